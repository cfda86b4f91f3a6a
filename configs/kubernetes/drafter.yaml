# Checked against the Kubernetes schemas and SPECTRE's own flag parser. Not yet run on a cluster.
apiVersion: apps/v1
# Gives each replica a model cache of its own, since most storage attaches to one node at a time.
kind: StatefulSet
metadata:
  name: spectre-drafter
spec:
  replicas: 2
  serviceName: spectre-link
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: spectre-drafter}
  template:
    metadata:
      labels: {app: spectre-drafter}
    spec:
      # Longer than the longest stream: after SIGTERM, SGLang finishes the requests that it has.
      terminationGracePeriodSeconds: 300
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # Any one will do: NVIDIA's GPU Operator, GKE, EKS with eksctl or Karpenter, and AKS.
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
              - matchExpressions: [{key: k8s.amazonaws.com/accelerator, operator: Exists}]
              - matchExpressions: [{key: karpenter.k8s.aws/instance-gpu-count, operator: Exists}]
              - matchExpressions: [{key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: sglang
          image: sglang-spectre:0.2.0
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --port=30001
            - --enable-metrics
            - --chunked-prefill-size=2048
            - --spectre-role=draft
            - --spectre-zmq-addr=0.0.0.0
            - --spectre-keys=/keys
            # The admin key, in a file so that no process list shows it. SGLang ignores --config=FILE.
            - --config
            - /keys/admin.yaml
          env:
            - {name: HF_HOME, value: /models}
          ports:
            - {name: http, containerPort: 30001}
            - {name: link, containerPort: 30009}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # /health generates a token: it takes at least 1 s, and gives up after 20 s.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 3
      volumes:
        - name: keys
          secret: {secretName: spectre-drafter-keys, defaultMode: 256}
        - name: shm
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: spectre-drafter
spec:
  selector: {app: spectre-drafter}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Headless, so that the name has one address per drafter and targets connect to each.
apiVersion: v1
kind: Service
metadata:
  name: spectre-link
spec:
  clusterIP: None
  selector: {app: spectre-drafter}
  ports:
    - {name: link, port: 30009}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-drafter
spec:
  podSelector:
    matchLabels: {app: spectre-drafter}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: spectre-target}
      ports:
        - port: 30009
    # The drafter's own users, and Prometheus.
    - ports:
        - port: 30001
