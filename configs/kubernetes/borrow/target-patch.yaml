# Makes a Deployment of a large model a target. It needs what drafter-patch.yaml needs.
#   kubectl patch deployment NAME --type json --patch-file target-patch.yaml
- {op: replace, path: /spec/template/spec/containers/0/image, value: REGISTRY/sglang-spectre:0.2.0}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --speculative-algorithm=SPECTRE}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --spectre-drafters=spectre-link:30009}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --spectre-keys=/spectre-keys}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: spectre-keys, mountPath: /spectre-keys, readOnly: true}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: spectre-keys, secret: {secretName: spectre-target-keys}}
