# Gives each pod the name <its host name>.<this name> in DNS.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "roundel.run" . }}
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "roundel.selector" . | nindent 4 }}
  ports:
    - {name: ssh, port: {{ int .Values.ssh.port }}}
