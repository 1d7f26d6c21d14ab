{{/* The controller's further environment, as a JSON map of strings. */}}
{{- define "flattop.settings" -}}
  {{- /* These have values of their own, some of which grant a role, so `env` must not set them too. */ -}}
  {{- $values := dict
    "FLATTOP_PORTS" "ports"
    "FLATTOP_PORT_POOLS" "portPools"
    "FLATTOP_WATCH_NAMESPACES" "watchNamespaces"
    "FLATTOP_FAULT_NAMESPACES" "faultNamespaces"
    "FLATTOP_RUNTIME_ENDPOINTS" "runtimeEndpoints" -}}
  {{- $settings := dict -}}
  {{- range $name, $value := .Values.env -}}
    {{- with get $values $name }}{{ fail (printf "env.%s: set the value %s instead" $name .) }}{{ end -}}
    {{- $_ := set $settings $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
  {{- end -}}
  {{- $pools := list -}}
  {{- range $name, $range := .Values.portPools }}{{ $pools = append $pools (printf "%s=%s" $name $range) }}{{ end -}}
  {{- with $pools }}{{ $_ := set $settings "FLATTOP_PORT_POOLS" (join "," .) }}{{ end -}}
  {{- with .Values.watchNamespaces }}{{ $_ := set $settings "FLATTOP_WATCH_NAMESPACES" (join "," .) }}{{ end -}}
  {{- with .Values.faultNamespaces }}{{ $_ := set $settings "FLATTOP_FAULT_NAMESPACES" (join "," .) }}{{ end -}}
  {{- if .Values.runtimeEndpoints }}{{ $_ := set $settings "FLATTOP_RUNTIME_ENDPOINTS" "true" }}{{ end -}}
  {{- toJson $settings -}}
{{- end -}}
