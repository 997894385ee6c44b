{{- /* The base64 program wraps its lines. */}}
{{- $private := .Values.ssh.privateKey | default "" | nospace }}
{{- $public := .Values.ssh.publicKey | default "" | nospace }}
{{- if and $private (not (contains "PRIVATE KEY-----" (b64dec $private))) }}
{{- fail "ssh.privateKey is not the Base64 of a private key. Give it the output of: base64 < id_ed25519" }}
{{- end }}
{{- if and $public (not (regexMatch "^(ssh|ecdsa)-\\S+ AAAA" (b64dec $public))) }}
{{- fail "ssh.publicKey is not the Base64 of a public key. Give it the output of: base64 < id_ed25519.pub" }}
{{- end }}
{{- if and $public (not $private) }}
{{- fail "ssh.publicKey needs its ssh.privateKey. Give both, or neither to have a pair generated" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "roundel.run" . }}
  labels:
    {{- include "roundel.selector" . | nindent 4 }}
data:
  private: {{ $private | default (genPrivateKey "ecdsa" | b64enc) | quote }}
  {{- with $public }}
  public: {{ quote . }}
  {{- end }}
