{{/* The pod of the driver or of a worker. It takes (list $ role). */}}
{{- define "roundel.pod" -}}
{{- $role := last . -}}
{{- with first . -}}
{{- $run := include "roundel.run" . -}}
metadata:
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  annotations: {{ toJson .Values.podAnnotations }}
spec:
  {{- if eq $role "driver" }}
  hostname: {{ $run }}-driver
  {{- end }}
  subdomain: {{ $run }}
  restartPolicy: Never
  # A Service named horovod or nccl would set HOROVOD_ or NCCL_ variables.
  enableServiceLinks: false
  securityContext: {{ toJson .Values.podSecurityContext }}
  {{- range $key, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "serviceAccountName" "terminationGracePeriodSeconds" "tolerations" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  containers:
    - name: {{ $role }}
      image: {{ include "roundel.image" . | quote }}
      imagePullPolicy: {{ toJson .Values.image.pullPolicy }}
      command: [bash, /horovod/generated/{{ $role }}.sh, "{{ int .Values.startTimeoutSeconds }}"]
      terminationMessagePolicy: FallbackToLogsOnError
      {{- range $key, $value := pick .Values "envFrom" "resources" "securityContext" }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      env:
        - name: TOTAL_SLOTS
          value: "{{ mul (include "roundel.slots" .) (add1 .Values.worker.number) }}"
        {{- range $name, $value := .Values.env }}
        {{- /* toString would write a large number with an exponent. Kubernetes expands $(NAME). */}}
        {{- $text := kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" }}
        - name: {{ quote $name }}
          value: {{ include "roundel.text" $text }}
        {{- end }}
      volumeMounts:
        - {name: roundel-files, mountPath: /horovod/generated}
        - {name: roundel-files, mountPath: /etc/ssh/ssh_config, subPath: ssh_config}
        - {name: roundel-keys, mountPath: /horovod/keys}
        - {name: roundel-state, mountPath: /run/horovod}
        - {name: roundel-shm, mountPath: /dev/shm}
        {{- range .Values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: roundel-files
      configMap: {name: {{ $run }}}
    - name: roundel-keys
      secret: {secretName: {{ $run }}}
    - name: roundel-state
      emptyDir: {medium: Memory}
    # A container's default /dev/shm has 64 MiB, too little for NCCL and PyTorch's data loaders.
    - name: roundel-shm
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize }}}
    {{- range .Values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
