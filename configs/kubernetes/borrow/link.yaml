# Headless, so that the name has one address per drafter and targets connect to each.
apiVersion: v1
kind: Service
metadata:
  name: spectre-link
spec:
  clusterIP: None
  selector: {spectre-role: draft}
  ports:
    - {name: link, port: 30009}
