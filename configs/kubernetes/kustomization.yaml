# spectre keygen configs/kubernetes/spectre-keys && kubectl apply -k configs/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [drafter.yaml, target.yaml]
images:
  - name: sglang-spectre
    newName: sglang-spectre  # Where you pushed the image.
secretGenerator:
  - name: spectre-drafter-keys
    files:
      - spectre-keys/drafter/drafter.secret
      - spectre-keys/drafter/target.public
      - spectre-keys/drafter/admin.yaml
  - name: spectre-target-keys
    files:
      - spectre-keys/target/target.secret
      - spectre-keys/target/drafter.public
      - spectre-keys/target/admin.yaml
