{{/* The pod of the driver or of a worker. It takes (list $ role). */}}
{{- define "roundel.pod" -}}
{{- $role := last . -}}
{{- with first . -}}
{{- $run := include "roundel.run" . -}}
{{- $addsAccount := true -}}
{{- range .Values.volumeMounts -}}
{{- if eq .mountPath "/etc/passwd" }}{{ $addsAccount = false }}{{ end -}}
{{- end -}}
metadata:
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
    {{- $ours := include "roundel.selector" . | fromYaml }}
    {{- range $name, $value := .Values.podLabels }}
    {{- if or (hasKey $ours $name) (eq $name "app.kubernetes.io/component") }}
    {{- fail (printf "podLabels has %s, which the chart sets itself. Remove it" $name) }}
    {{- end }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
  {{- $default := dict "kubectl.kubernetes.io/default-container" $role }}
  annotations: {{ merge (dict) (.Values.podAnnotations | default dict) $default | toJson }}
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
  {{- /* Kubernetes refuses an empty runtimeClassName. */}}
  {{- range $key, $value := pick .Values "priorityClassName" "runtimeClassName" "schedulerName" }}
  {{- if $value }}
  {{ $key }}: {{ quote $value }}
  {{- end }}
  {{- end }}
  {{- if .Values.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- if $addsAccount }}
  # SSH needs an account for the pod's user, whose id the cluster may choose.
  initContainers:
    - name: account
      {{- include "roundel.container" . | nindent 6 }}
      command: [bash, /horovod/generated/account.sh]
      volumeMounts:
        - {name: roundel-files, mountPath: /horovod/generated}
        - {name: roundel-account, mountPath: /horovod/account}
        - {name: roundel-state, mountPath: /run/horovod}
  {{- end }}
  containers:
    - name: {{ $role }}
      {{- include "roundel.container" . | nindent 6 }}
      command: [bash, /horovod/generated/{{ $role }}.sh, "{{ int .Values.startTimeoutSeconds }}"]
      envFrom: {{ toJson .Values.envFrom }}
      {{- if .Values.hostNetwork }}
      # Claiming the port puts each pod on a node of its own, so that no two have one host name.
      ports:
        - {containerPort: {{ int .Values.ssh.port }}, hostPort: {{ int .Values.ssh.port }}}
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
        {{- if $addsAccount }}
        - {name: roundel-account, mountPath: /etc/passwd, subPath: passwd, readOnly: true}
        {{- end }}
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
    - name: roundel-account
      emptyDir: {medium: Memory}
    # A container's default /dev/shm has 64 MiB, too little for NCCL and PyTorch's data loaders.
    - name: roundel-shm
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize }}}
    {{- range .Values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}

{{/* What a pod's containers have in common. Kubernetes counts the resources only once. */}}
{{- define "roundel.container" -}}
image: {{ include "roundel.image" . | quote }}
imagePullPolicy: {{ toJson .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- range $key, $value := pick .Values "resources" "securityContext" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
