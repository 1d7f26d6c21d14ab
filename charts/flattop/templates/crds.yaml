{{- /* Templates, because Helm never upgrades a chart's crds/ folder. */ -}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
---
{{ $.Files.Get $path }}
{{- else }}
{{- fail "files/crds is empty: it is a symbolic link, so check the repository out with links enabled" }}
{{- end }}
{{- end }}
