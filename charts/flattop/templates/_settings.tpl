{{/* The controller's further environment, as a JSON map of strings. */}}
{{- define "flattop.settings" -}}
  {{- /* These go together with a role, or are set by the Deployment, so `env` must not set them behind its back. */ -}}
  {{- $values := dict
    "FLATTOP_PORTS" "ports"
    "FLATTOP_WATCH_NAMESPACES" "watchNamespaces"
    "FLATTOP_FAULT_NAMESPACES" "faultNamespaces"
    "FLATTOP_RUNTIME_ENDPOINTS" "runtimeEndpoints" -}}
  {{- $settings := dict -}}
  {{- range $name, $value := .Values.env -}}
    {{- with get $values $name }}{{ fail (printf "env.%s: set the value %s instead" $name .) }}{{ end -}}
    {{- $_ := set $settings $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
  {{- end -}}
  {{- with .Values.watchNamespaces }}{{ $_ := set $settings "FLATTOP_WATCH_NAMESPACES" (join "," .) }}{{ end -}}
  {{- with .Values.faultNamespaces }}{{ $_ := set $settings "FLATTOP_FAULT_NAMESPACES" (join "," .) }}{{ end -}}
  {{- if .Values.runtimeEndpoints }}{{ $_ := set $settings "FLATTOP_RUNTIME_ENDPOINTS" "true" }}{{ end -}}
  {{- toJson $settings -}}
{{- end -}}
