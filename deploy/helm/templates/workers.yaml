{{- if int .Values.worker.number }}
# Unlike a StatefulSet's, a Job's pods can end, and give their GPUs back.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "roundel.run" . }}-worker
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
spec:
  # Each pod's host name is the Job's name and its index.
  completionMode: Indexed
  completions: {{ int .Values.worker.number }}
  parallelism: {{ int .Values.worker.number }}
  backoffLimit: 0
  template:
    {{- include "roundel.pod" (list . "worker") | nindent 4 }}
{{- end }}
