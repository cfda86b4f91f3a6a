# Checked against the Kubernetes schemas and SPECTRE's own flag parser. Not yet run on a cluster.
apiVersion: apps/v1
# Gives each replica a model cache of its own, since most storage attaches to one node at a time.
kind: StatefulSet
metadata:
  name: spectre-target
spec:
  replicas: 2
  serviceName: spectre-target
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: spectre-target}
  template:
    metadata:
      labels: {app: spectre-target}
    spec:
      # Longer than the longest stream: after SIGTERM, SGLang finishes the requests that it has.
      terminationGracePeriodSeconds: 600
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # A card of 80 GB or more, as NVIDIA's GPU Operator, GKE, EKS or AKS names it. Any one will do.
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.memory, operator: Gt, values: ["79000"]}]
              - matchExpressions:
                  - key: cloud.google.com/gke-accelerator
                    operator: In
                    values: [nvidia-h100-80gb, nvidia-h100-mega-80gb, nvidia-h200-141gb, nvidia-b200]
              - matchExpressions:
                  - key: node.kubernetes.io/instance-type
                    operator: In
                    values:
                      - p5.48xlarge
                      - p5e.48xlarge
                      - p5en.48xlarge
                      - Standard_NC40ads_H100_v5
                      - Standard_ND96isr_H100_v5
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: sglang
          image: sglang-spectre:0.2.0
          args:
            # In bfloat16 its weights would leave an 80 GB card almost no room for KV.
            - --model-path=Qwen/Qwen3-32B-FP8
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
            - --speculative-algorithm=SPECTRE
            - --spectre-drafters=spectre-link:30009
            - --spectre-keys=/keys
            # The admin key, in a file so that no process list shows it. SGLang ignores --config=FILE.
            - --config
            - /keys/admin.yaml
          env:
            - {name: HF_HOME, value: /models}
          ports:
            - {name: http, containerPort: 30000}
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
          secret: {secretName: spectre-target-keys, defaultMode: 256}
        - name: shm
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 150Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: spectre-target
spec:
  selector: {app: spectre-target}
  ports:
    - {name: http, port: 80, targetPort: http}
