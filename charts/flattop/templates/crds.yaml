{{- /* Templates, because Helm never upgrades a chart's crds/ folder. Deleting one would end every match. */ -}}
{{- if .Values.crds.install }}
{{- $kept := dict
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Prune=false,Delete=false"
  "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $definition := $.Files.Get $path | fromYaml }}
{{- $_ := set $definition.metadata "annotations" $kept }}
---
{{ toYaml $definition }}
{{- else }}
{{- fail "files/crds is empty: it is a symbolic link, so check the repository out with links enabled" }}
{{- end }}
{{- end }}
