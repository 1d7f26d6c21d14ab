apiVersion: v2
name: flattop
description: Runs dedicated game servers on Kubernetes, and never ends a live match
version: 0.1.0
appVersion: 0.1.0
# The suffix admits versions such as 1.33.4-eks-1 and 1.33.4-gke.1.
kubeVersion: ">=1.32.0-0"
keywords: [game-servers, agones, carrier]
