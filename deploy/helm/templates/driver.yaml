apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "roundel.run" . }}-driver
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
spec:
  # Do not retry: the workers exit when the first driver does.
  backoffLimit: 0
  template:
    {{- include "roundel.pod" (list . "driver") | nindent 4 }}
