{{- $run := include "roundel.run" . }}
{{- $slots := include "roundel.slots" . }}
# The files of /horovod/generated.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $run }}
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
data:
  # The command is a file, since Kubernetes rewrites $$ and $(NAME) in a container's arguments.
  command: {{ include "roundel.text" .Values.driver.command }}
  hostfile: |
    {{- /* On the host's network, a pod has the name of its node. */}}
    {{ if .Values.hostNetwork }}localhost{{ else }}{{ $run }}-driver{{ end }} slots={{ $slots }}
    {{- range until (int .Values.worker.number) }}
    {{ $run }}-worker-{{ . }}.{{ $run }} slots={{ $slots }}
    {{- end }}
  ssh_config: |
    Include /run/horovod/*.address
    Host {{ $run }}-worker-*
      Port {{ int .Values.ssh.port }}
      IdentityFile /run/horovod/key
      UserKnownHostsFile /run/horovod/known_hosts
      HostKeyAlias worker
      StrictHostKeyChecking yes
      BatchMode yes
  sshd_config: |
    Port {{ int .Values.ssh.port }}
    HostKey /run/horovod/key
    AuthorizedKeysFile /run/horovod/key.pub
    AuthenticationMethods publickey
    ForceCommand bash /horovod/generated/login.sh
    PidFile none
    Subsystem sftp /usr/lib/openssh/sftp-server
    # Kubernetes makes the key's folder writable for all.
    StrictModes no
    # A driver whose node is lost closes no connection. Debian 12's sshd waits twice as long as
    # these say, which makes five and a half minutes.
    ClientAliveInterval 15
    ClientAliveCountMax 10
  {{- range $path, $_ := .Files.Glob "files/*.sh" }}
  {{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
  {{- end }}
