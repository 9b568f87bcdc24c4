backends:
  a: { url: "http://127.0.0.1:8000", max_concurrent: 3 }
deadlines: { queue: 5m, stall: 1m }
region: released
status_path: /tokenclock/status
proxy: { listen: "127.0.0.1:0" }
