{{/* What the templates derive from the release and its values. */}}

{{/*
Each revision is a run with objects of its own. A Job's pods cannot be changed, and a new driver
must not meet an old worker, key or DNS record.
*/}}
{{- define "roundel.run" -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) -}}
{{- fail (printf "the release's name, %q, becomes part of host names: start it with a letter, and use at most 40 letters, digits and dashes" .Release.Name) -}}
{{- end -}}
{{ .Release.Name }}-{{ .Release.Revision }}
{{- end }}

{{- define "roundel.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
roundel/run: {{ include "roundel.run" . }}
{{- end }}

{{- define "roundel.gpus" -}}
{{ dig "limits" "nvidia.com/gpu" 0 (.Values.resources | default dict) | int }}
{{- end }}

{{- define "roundel.slots" -}}
{{ int .Values.slots | default (include "roundel.gpus" . | int) | default 1 }}
{{- end }}

{{- define "roundel.image" -}}
{{- $image := .Values.image -}}
{{- if and (include "roundel.gpus" . | int) (eq $image.variant "cpu") (not $image.tag) -}}
{{- fail "resources.limits asks for GPUs, which the cpu image cannot use: set image.variant to gpu" -}}
{{- end -}}
{{ $image.repository }}:{{ $image.tag | default (printf "%s-%s" .Chart.AppVersion $image.variant) }}
{{- end }}

{{/* Quotes any text as a YAML string, and escapes the phrase that Helm deletes from output. */}}
{{- define "roundel.text" -}}
{{ quote . | replace "<no value>" "\\x3cno value>" }}
{{- end }}
