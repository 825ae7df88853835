{{- $isGroup := gt (int .Values.replicas) 1 }}
{{- $selector := include "ferrymq.selectorLabels" . | fromYaml }}
{{- $secrets := include "ferrymq.secrets" . | fromYaml }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "ferrymq.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "ferrymq.headlessName" . | quote }}
  # A group forms only when all its replicas run, so no pod may wait for another to be ready.
  # An upgrade still replaces one pod at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict) $selector (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- .Values.podAnnotations | default dict | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # The variables that describe Services could begin with FERRYMQ_, as the broker's own do.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      priorityClassName: {{ .Values.priorityClassName | default "" | quote }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      affinity:
        nodeAffinity: {{- toYaml .Values.nodeAffinity | nindent 10 }}
        {{- if and $isGroup .Values.replication.requireSeparateNodes }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- toYaml $selector | nindent 18 }}
        {{- end }}
      {{- if $isGroup }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - name: ferrymq
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "ferrymq.arguments" . | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if .Values.users.adminSecret }}
            - {name: FERRYMQ_ADMIN_PASSWORD_FILE, value: /etc/ferrymq/admin/password}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ include "ferrymq.httpPort" . }}}
            {{- range $name, $port := .Values.ports }}
            - {name: {{ quote $name }}, containerPort: {{ $port }}}
            {{- end }}
            {{- if $isGroup }}
            - {name: replication, containerPort: {{ include "ferrymq.replicaPort" . }}}
            {{- end }}
          # Only readiness depends on the other replicas, so a lost majority restarts no pod.
          startupProbe:
            httpGet: {path: /healthz, {{ include "ferrymq.probeTarget" . }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, {{ include "ferrymq.probeTarget" . }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, {{ include "ferrymq.probeTarget" . }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          resources: {{- toYaml .Values.resources | nindent 12 }}
          # A broker that refuses to start says why in its last line, which `kubectl describe` shows.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No mount has a subPath, because Kubernetes would then never update its files.
          volumeMounts:
            - {name: data, mountPath: /var/lib/ferrymq}
            - {name: settings, mountPath: /etc/ferrymq/settings, readOnly: true}
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/ferrymq/{{ $name }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ include "ferrymq.name" . | quote }}}
        {{- range $name, $mount := $secrets }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote $mount.secret }}
            defaultMode: 0440
            items:
              {{- range $mount.keys }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.persistence.size }}}
