{{- $labels := .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
# Its name is the metrics' job label.
apiVersion: v1
kind: Service
metadata:
  name: flattop
  namespace: {{ .Release.Namespace | quote }}
  labels: {app.kubernetes.io/name: flattop, app.kubernetes.io/component: metrics}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: flattop}
  ports:
    - {name: metrics, port: 8080, targetPort: health}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: flattop
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: flattop, app.kubernetes.io/component: metrics}
  endpoints:
    - {port: metrics, path: /metrics}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: flattop
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | required "files/alerts.yaml is missing" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: flattop-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  flattop.json: {{ .Files.Get "files/dashboard.json" | required "files/dashboard.json is missing" | toJson }}
{{- end }}
