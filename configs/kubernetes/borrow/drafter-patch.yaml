# Makes a Deployment of a small model a drafter. Its model, selector, Service and probes stay as they are.
#   kubectl patch deployment NAME --type json --patch-file drafter-patch.yaml
# The first container must run SGLang itself, with its flags in `args`, and have a volume such as /dev/shm.
- {op: replace, path: /spec/template/spec/containers/0/image, value: REGISTRY/sglang-spectre:0.2.0}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --spectre-role=draft}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --spectre-zmq-addr=0.0.0.0}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --spectre-keys=/spectre-keys}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: spectre-keys, mountPath: /spectre-keys, readOnly: true}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: spectre-keys, secret: {secretName: spectre-drafter-keys}}
# link.yaml finds the pods by this.
- {op: add, path: /spec/template/metadata/labels/spectre-role, value: draft}
