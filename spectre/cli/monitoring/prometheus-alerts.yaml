# Names match both `sglang:` and `sglang_`, since a router or a scrape may rewrite the colon.
# None of these alerts means a wrong reply: a target without drafts is only slower.
# A target with --spectre-drafters none borrows nothing, so it is no fault when it gains nothing.
groups:
  - name: spectre
    rules:
      - alert: SpectreNoDrafter
        expr: |
          (
            min by (instance) ({__name__=~"sglang[:_]spectre_usable_drafters"})
            unless on (instance) ({__name__=~"sglang[:_]spectre_diagnosis", reason="speculation off"} > 0)
            unless on (instance) ({__name__=~"sglang[:_]spectre_lookup_only"} > 0)
          ) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no usable drafter. `spectre status` says why."
      - alert: SpectreSlowerThanPlain
        expr: min by (instance) ({__name__=~"sglang[:_]spectre_gain"}) < 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is slower than plain decoding. Try `spectre control` with --mode auto or --speculation off."
      - alert: SpectreNotHelping
        expr: |
          (
            max by (instance, reason) (avg_over_time(
              {__name__=~"sglang[:_]spectre_diagnosis", reason!~"helping|not measured"}[15m]))
            unless on (instance) ({__name__=~"sglang[:_]spectre_lookup_only"} > 0)
          ) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Speculation is not helping {{ $labels.instance }}: {{ $labels.reason }}."
      - alert: SpectreUndraftedTraffic
        expr: |
          max by (instance) (sum without (reason) (
            {__name__=~"sglang[:_]spectre_held_back_share", reason=~"undrafted.*"})) > 0.25
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Over a quarter of the traffic of {{ $labels.instance }} can get no drafts. `spectre status` says why."
      - alert: SpectreBreakerOpen
        expr: max by (instance, drafter) (avg_over_time({__name__=~"sglang[:_]spectre_breaker_open"}[5m])) > 0.5
        labels: {severity: warning}
        annotations:
          summary: "Drafter {{ $labels.drafter }} keeps missing the deadlines of {{ $labels.instance }}."
      - alert: SpectreAcceptLengthNearOne
        expr: |
          (
            max by (instance) ({__name__=~"sglang[:_]spectre_accepted_length"})
            unless on (instance) ({__name__=~"sglang[:_]spectre_lookup_only"} > 0)
          ) < 1.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} gains almost nothing from drafts. `spectre status` says why."
      - alert: SpectreDrafterUsersWait
        expr: |
          (
            histogram_quantile(0.99, sum by (instance, le) (
              rate({__name__=~"sglang[:_]time_to_first_token_seconds_bucket"}[5m])))
            and on (instance) {__name__=~"sglang[:_]spectre_targets"}
          ) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Users of drafter {{ $labels.instance }} wait over 2 s. Lower --spectre-max-draft-priority-steps."
      - alert: SpectreFailedHandshakes
        expr: sum by (instance) (increase({__name__=~"sglang[:_]spectre_auth_failures_total"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A peer of {{ $labels.instance }} has no key or a wrong one."
      - alert: SpectreSelfCheckFailed
        expr: max by (instance) ({__name__=~"sglang[:_]spectre_self_check", outcome="failed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "A verify of {{ $labels.instance }} differs from its plain decoding, and is switched off. `spectre status` says which."
      - alert: SpectreInternalError
        expr: sum by (instance) (increase({__name__=~"sglang[:_]spectre_internal_errors_total"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "SPECTRE contained an error on {{ $labels.instance }}. Its log has the trace."
