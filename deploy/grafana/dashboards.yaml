apiVersion: 1
providers:
  - {name: unspool, type: file, options: {path: /etc/unspool}}
