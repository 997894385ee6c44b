{{- if int .Values.worker.number }}
# This is a Job because its pods, unlike a StatefulSet's, can finish and release their GPUs.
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
