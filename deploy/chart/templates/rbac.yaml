apiVersion: v1
kind: ServiceAccount
metadata: {{- include "warmroute.metadata" (list . "" "router" (.Values.serviceAccount).annotations) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- if contains "inferencePool:" (include "warmroute.models" .) }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "warmroute.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "warmroute.name" . }}, namespace: {{ quote .Release.Namespace }}}
