;; The floor under the filter's cost: the calls to Envoy that it makes for a healthy stream, with no
;; logic between them and one byte of state. `make bench-floor` measures this in the filter's place.
(module
  (import "wasi_snapshot_preview1" "clock_time_get" (func $time (param i32 i64 i32) (result i32)))
  (import "env" "proxy_get_buffer_bytes" (func $get_body (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_get_header_map_pairs" (func $get_headers (param i32 i32 i32) (result i32)))
  (import "env" "proxy_add_header_map_value" (func $add_header (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_continue_stream" (func $resume (param i32) (result i32)))
  (import "env" "proxy_get_shared_data" (func $get_shared (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_set_shared_data" (func $set_shared (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_register_shared_queue" (func $open_queue (param i32 i32 i32) (result i32)))
  (import "env" "proxy_enqueue_shared_queue" (func $enqueue (param i32 i32 i32) (result i32)))
  (import "env" "proxy_dequeue_shared_queue" (func $dequeue (param i32 i32 i32) (result i32)))
  (import "env" "proxy_set_effective_context" (func $enter (param i32) (result i32)))
  (import "env" "proxy_get_property" (func $get_property (param i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_set_property" (func $set_property (param i32 i32 i32 i32) (result i32)))

  ;; Below 64: what calls return. From 64 KiB: each stream's state. From 128 KiB: what Envoy copies in.
  (memory (export "memory") 300)
  (data (i32.const 64) "x-tokenclock-backenda")
  (data (i32.const 96) "x-tokenclock-attempts")
  (data (i32.const 128) "server-timing")
  (func (export "proxy_abi_version_0_2_1"))
  (func (export "malloc") (param i32) (result i32) (i32.const 0x20000))

  ;; Holds 1 once the request has its backend, and 2 once Envoy buffers the response.
  (func $state (param $stream i32) (result i32)
    (i32.or (i32.const 0x10000) (i32.and (local.get $stream) (i32.const 0xffff))))
  (func $clock (drop (call $time (i32.const 1) (i64.const 0) (i32.const 0))))
  (func $headers (param $map i32)
    (drop (call $get_headers (local.get $map) (i32.const 8) (i32.const 12))))
  (func $label (param $map i32) (param $name i32) (param $length i32)
    (drop (call $add_header (local.get $map) (local.get $name) (local.get $length) (i32.const 84) (i32.const 1))))
  (func $read (param $body i32) (param $size i32)
    (call $clock)
    (if (local.get $size) (then
      (drop (call $get_body (local.get $body) (i32.const 0) (local.get $size) (i32.const 8) (i32.const 12))))))
  (func $look (drop (call $get_shared (i32.const 66) (i32.const 10) (i32.const 8) (i32.const 12) (i32.const 16))))
  (func $book_slot
    (call $look)
    (drop (call $set_shared (i32.const 66) (i32.const 10) (i32.const 64) (i32.const 64) (i32.const 0))))

  (func (export "proxy_on_context_create") (param $stream i32) (param i32)
    (i32.store8 (call $state (local.get $stream)) (i32.const 0)))
  (func (export "proxy_on_done") (param i32) (result i32) (i32.const 1))
  (func (export "proxy_on_delete") (param i32))

  (func (export "proxy_on_request_headers") (param i32 i32 i32) (result i32)
    ;; Whether another copy of the filter has claimed the stream, and this one's claim.
    (drop (call $get_property (i32.const 128) (i32.const 13) (i32.const 8) (i32.const 12)))
    (drop (call $set_property (i32.const 128) (i32.const 13) (i32.const 84) (i32.const 1)))
    (call $headers (i32.const 0))
    (call $clock)
    (call $clock)
    (i32.const 1))

  ;; The filter holds a body until it has ended. This lets each piece go, which costs less.
  (func (export "proxy_on_request_body") (param $stream i32) (param $size i32) (param i32) (result i32)
    (if (local.get $size) (then (call $read (i32.const 0) (local.get $size))))
    (if (i32.eqz (i32.load8_u (call $state (local.get $stream)))) (then
      (i32.store8 (call $state (local.get $stream)) (i32.const 1))
      ;; The health of two backends.
      (call $look)
      (call $look)
      (call $book_slot)
      (call $label (i32.const 0) (i32.const 64) (i32.const 20))))
    (i32.const 0))

  (func (export "proxy_on_response_headers") (param i32 i32 i32) (result i32)
    (call $clock)
    (call $headers (i32.const 2))
    (i32.const 1))

  (func (export "proxy_on_response_body") (param $stream i32) (param $size i32) (param $end i32) (result i32)
    (call $read (i32.const 1) (local.get $size))
    (if (i32.eq (i32.load8_u (call $state (local.get $stream))) (i32.const 2)) (then
      (drop (call $resume (i32.const 1)))
      (return (i32.const 1))))
    (if (i32.eqz (local.get $size)) (then (return (i32.const 0))))
    (call $label (i32.const 2) (i32.const 64) (i32.const 20))
    (call $label (i32.const 2) (i32.const 96) (i32.const 21))
    (call $label (i32.const 2) (i32.const 128) (i32.const 13))
    ;; An answer that is whole already, ending in "[DONE]\n\n", needs no pause.
    (if (i32.or (local.get $end)
          (i64.eq (i64.load offset=131064 (local.get $size)) (i64.const 0x0a0a5d454e4f445b)))
      (then (return (i32.const 0))))
    (i32.store8 (call $state (local.get $stream)) (i32.const 2))
    (if (i32.eqz (i32.load (i32.const 32))) (then
      (drop (call $open_queue (i32.const 66) (i32.const 10) (i32.const 32)))))
    (i32.store (i32.const 36) (local.get $stream))
    (drop (call $enqueue (i32.load (i32.const 32)) (i32.const 36) (i32.const 4)))
    (i32.const 1))

  (func (export "proxy_on_queue_ready") (param i32) (param $queue i32)
    (drop (call $dequeue (local.get $queue) (i32.const 8) (i32.const 12)))
    (if (i32.eqz (call $enter (i32.load (i32.const 0x20000)))) (then
      (drop (call $resume (i32.const 1))))))

  (func (export "proxy_on_log") (param i32)
    (call $clock)
    (call $book_slot)
    (drop (call $set_property (i32.const 66) (i32.const 10) (i32.const 1024) (i32.const 1300)))))
