;; The floor under the filter's cost: the calls to Envoy that it makes for a healthy stream, with no
;; logic between them and a few bytes of state. `make bench` measures this beside the filter.
;;
;; In the relay it is listed three times, and plays the same parts as filter/wasm/src/relay.
;;
;; Each `offset=` is decimal, because the assembler in Debian 12 (binaryen 108) reads no other.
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
  (import "env" "proxy_get_header_map_value" (func $get_header (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_replace_header_map_value" (func $set_header (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_remove_header_map_value" (func $remove_header (param i32 i32 i32) (result i32)))
  (import "env" "proxy_set_buffer_bytes" (func $set_body (param i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_send_local_response" (func $reply (param i32 i32 i32 i32 i32 i32 i32 i32) (result i32)))
  (import "env" "proxy_http_call" (func $call_out (param i32 i32 i32 i32 i32 i32 i32 i32 i32 i32) (result i32)))

  ;; Below 64: what calls return. From 1 MiB: each context's state. From 4 MiB: what Envoy copies in.
  (memory (export "memory") 360)
  (global $inbox (mut i32) (i32.const 0x400000))
  (global $is_relay (mut i32) (i32.const 0))
  (data (i32.const 64) "x-tokenclock-backenda")
  (data (i32.const 96) "x-tokenclock-attempts")
  (data (i32.const 128) "server-timing")
  (data (i32.const 160) "plugin_root_id")
  (data (i32.const 192) "x-tokenclock-relay")
  (data (i32.const 224) "tokenclock_inner")
  (data (i32.const 256) "content-length")
  (data (i32.const 288) "content-type")
  (data (i32.const 320) "text/event-stream")
  ;; The ticket: the front route for the benchmark's longest `total`, a part, and a line's number.
  (data (i32.const 352) "1202s/P0000")
  (data (i32.const 384) "upstream\00address")
  (func (export "proxy_abi_version_0_2_1"))
  (func (export "malloc") (param i32) (result i32) (global.get $inbox))

  ;; A context has 32 bytes:
  ;;   0  its part: "w"riter, "h"older, "c"arrier, "a"ttempt, or 0 for the filter outside the relay
  ;;   1  its stage: 1 once the request has its backend, 2 once Envoy buffers the response
  ;;   4  its line, which is the writer's context
  ;; A line also has:
  ;;   2  whether the writer is open      3  whether the answer has ended
  ;;   8  its holder     12  its carrier     16  its attempt     20  the bytes that wait there
  (func $state (param $context i32) (result i32)
    (i32.or (i32.const 0x100000) (i32.shl (i32.and (local.get $context) (i32.const 0xffff)) (i32.const 5))))
  (func $is (param $context i32) (param $part i32) (result i32)
    (i32.eq (i32.load8_u (call $state (local.get $context))) (local.get $part)))
  (func $stage (param $context i32) (result i32) (i32.load8_u offset=1 (call $state (local.get $context))))
  (func $set_stage (param $context i32) (param $to i32)
    (i32.store8 offset=1 (call $state (local.get $context)) (local.get $to)))
  (func $writer (param $context i32) (result i32) (i32.load offset=4 (call $state (local.get $context))))
  (func $line (param $context i32) (result i32) (call $state (call $writer (local.get $context))))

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
  (func $label_response
    (call $label (i32.const 2) (i32.const 64) (i32.const 20))
    (call $label (i32.const 2) (i32.const 96) (i32.const 21))
    (call $label (i32.const 2) (i32.const 128) (i32.const 13)))
  (func $post (param $context i32)
    (i32.store (i32.const 36) (local.get $context))
    (drop (call $enqueue (i32.load (i32.const 32)) (i32.const 36) (i32.const 4))))

  ;; A number takes six bits in each of four characters.
  (func $write_ticket (param $part i32) (param $line i32)
    (i32.store8 (i32.const 358) (local.get $part))
    (i32.store (i32.const 359) (i32.add (i32.const 0x30303030)
      (i32.or (i32.or (i32.and (local.get $line) (i32.const 0x3f))
                      (i32.and (i32.shl (local.get $line) (i32.const 2)) (i32.const 0x3f00)))
              (i32.or (i32.and (i32.shl (local.get $line) (i32.const 4)) (i32.const 0x3f0000))
                      (i32.and (i32.shl (local.get $line) (i32.const 6)) (i32.const 0x3f000000))))))
    (drop (call $set_header (i32.const 0) (i32.const 192) (i32.const 18) (i32.const 352) (i32.const 11))))
  ;; Notes the context's line, and gives the part that the ticket names.
  (func $read_ticket (param $context i32) (result i32) (local $bits i32)
    (drop (call $get_header (i32.const 0) (i32.const 192) (i32.const 18) (i32.const 8) (i32.const 12)))
    (local.set $bits (i32.sub (i32.load offset=7 (global.get $inbox)) (i32.const 0x30303030)))
    (i32.store offset=4 (call $state (local.get $context))
      (i32.or (i32.or (i32.and (local.get $bits) (i32.const 0x3f))
                      (i32.shr_u (i32.and (local.get $bits) (i32.const 0x3f00)) (i32.const 2)))
              (i32.or (i32.shr_u (i32.and (local.get $bits) (i32.const 0x3f0000)) (i32.const 4))
                      (i32.shr_u (i32.and (local.get $bits) (i32.const 0x3f000000)) (i32.const 6)))))
    (i32.load8_u offset=6 (global.get $inbox)))

  ;; The two other parts' root ids are "tokenclock_writer" and "tokenclock_holder".
  (func (export "proxy_on_configure") (param $root i32) (param i32) (result i32)
    (i32.store (i32.const 12) (i32.const 0))
    (drop (call $get_property (i32.const 160) (i32.const 14) (i32.const 8) (i32.const 12)))
    (if (i32.eq (i32.load (i32.const 12)) (i32.const 17)) (then
      (global.set $is_relay (i32.const 1))
      (i32.store8 offset=4096 (local.get $root) (i32.load8_u offset=11 (global.get $inbox)))))
    (i32.const 1))
  (func (export "proxy_on_context_create") (param $context i32) (param $root i32)
    (i32.store (call $state (local.get $context)) (i32.load8_u offset=4096 (local.get $root))))
  (func (export "proxy_on_done") (param i32) (result i32) (i32.const 1))
  (func (export "proxy_on_delete") (param i32))
  (func (export "proxy_on_http_call_response") (param i32 i32 i32 i32 i32))

  (func (export "proxy_on_request_headers") (param $stream i32) (param i32 i32) (result i32)
    (if (call $is (local.get $stream) (i32.const 0x77)) (then
      (call $headers (i32.const 0))
      (i32.store offset=4 (call $state (local.get $stream)) (local.get $stream))
      (call $write_ticket (i32.const 0x63) (local.get $stream))
      (return (i32.const 0))))
    (if (call $is (local.get $stream) (i32.const 0x68)) (then
      (if (i32.eq (call $read_ticket (local.get $stream)) (i32.const 0x63)) (then
        (call $set_stage (local.get $stream) (i32.const 1))
        (i32.store offset=8 (call $line (local.get $stream)) (local.get $stream))))
      (return (i32.const 0))))
    (if (i32.eqz (i32.load (i32.const 32))) (then
      (drop (call $open_queue (i32.const 66) (i32.const 10) (i32.const 32)))))
    ;; Its claim to the stream, against another copy of the filter.
    (drop (call $set_property (i32.const 128) (i32.const 13) (i32.const 84) (i32.const 1)))
    (call $headers (i32.const 0))
    (call $clock)
    (if (global.get $is_relay) (then
      (i32.store8 (call $state (local.get $stream)) (call $read_ticket (local.get $stream)))
      (drop (call $remove_header (i32.const 0) (i32.const 192) (i32.const 18)))))
    (i32.const 1))

  ;; The carrier keeps its body, and sends a copy to the inner listener.
  (func $carry (param $stream i32) (param $size i32)
    (i32.store offset=12 (call $line (local.get $stream)) (local.get $stream))
    (call $read (i32.const 0) (local.get $size))
    (call $write_ticket (i32.const 0x61) (call $writer (local.get $stream)))
    (global.set $inbox (i32.const 0x10000))
    (call $headers (i32.const 0))
    (global.set $inbox (i32.const 0x400000))
    (drop (call $call_out (i32.const 224) (i32.const 16) (i32.const 0x10000) (i32.load (i32.const 12))
      (global.get $inbox) (local.get $size) (i32.const 0) (i32.const 0) (i32.const 1200000) (i32.const 16))))

  ;; The filter holds any body until it has ended. This lets each piece go, which costs less.
  (func (export "proxy_on_request_body") (param $stream i32) (param $size i32) (param $end i32) (result i32)
    (if (i32.or (call $is (local.get $stream) (i32.const 0x77)) (call $is (local.get $stream) (i32.const 0x68)))
      (then (return (i32.const 0))))
    (if (call $is (local.get $stream) (i32.const 0x63)) (then
      (if (local.get $end) (then (call $carry (local.get $stream) (local.get $size))))
      (return (i32.const 1))))
    (if (local.get $size) (then (call $read (i32.const 0) (local.get $size))))
    (if (i32.eqz (call $stage (local.get $stream))) (then
      (call $set_stage (local.get $stream) (i32.const 1))
      ;; The health of two backends.
      (call $look)
      (call $look)
      (call $book_slot)
      (call $label (i32.const 0) (i32.const 64) (i32.const 20))))
    (i32.const 0))

  (func (export "proxy_on_response_headers") (param $stream i32) (param i32 i32) (result i32)
    (if (call $is (local.get $stream) (i32.const 0x63)) (then
      (drop (call $remove_header (i32.const 2) (i32.const 256) (i32.const 14)))
      (drop (call $set_header (i32.const 2) (i32.const 288) (i32.const 12) (i32.const 320) (i32.const 17)))
      (call $label_response)))
    (if (i32.or (call $is (local.get $stream) (i32.const 0)) (call $is (local.get $stream) (i32.const 0x61))) (then
      (call $clock)
      (call $headers (i32.const 2))
      (drop (call $get_property (i32.const 384) (i32.const 16) (i32.const 8) (i32.const 12)))))
    (call $is (local.get $stream) (i32.const 0)))

  ;; Moves what waits in the current attempt's buffer to the client's, and ends that after the last.
  (func $pass_on (param $attempt i32) (local $line i32) (local $size i32)
    (local.set $line (call $line (local.get $attempt)))
    (local.set $size (i32.load offset=20 (local.get $line)))
    (i32.store offset=20 (local.get $line) (i32.const 0))
    (call $read (i32.const 1) (local.get $size))
    (if (local.get $size) (then
      (drop (call $set_body (i32.const 1) (i32.const 0) (local.get $size) (i32.const 0) (i32.const 0)))
      (if (i32.eqz (call $enter (call $writer (local.get $attempt)))) (then
        (drop (call $set_body (i32.const 1) (i32.const 0x7fffffff) (i32.const 0) (global.get $inbox) (local.get $size)))
        (drop (call $resume (i32.const 1)))))))
    (if (i32.load8_u offset=3 (local.get $line)) (then
      (if (i32.eqz (call $enter (i32.load offset=8 (local.get $line)))) (then
        (drop (call $resume (i32.const 1))))))))

  (func $relay_body (param $stream i32) (param $size i32) (param $end i32) (result i32) (local $line i32)
    (local.set $line (call $line (local.get $stream)))
    (if (call $is (local.get $stream) (i32.const 0x61)) (then
      (i32.store offset=20 (local.get $line) (local.get $size))
      (i32.store8 offset=3 (local.get $line) (local.get $end))
      (if (i32.load8_u offset=2 (local.get $line)) (then
        (call $pass_on (local.get $stream))
        (return (i32.eqz (local.get $end)))))
      (if (i32.eq (call $stage (local.get $stream)) (i32.const 1)) (then
        (call $set_stage (local.get $stream) (i32.const 2))
        (i32.store offset=16 (local.get $line) (local.get $stream))
        (call $post (i32.load offset=12 (local.get $line)))))
      (return (i32.const 1))))
    ;; Removing from the trailers makes them, so that the carrier's one byte does not end the stream.
    (if (call $is (local.get $stream) (i32.const 0x63)) (then
      (drop (call $remove_header (i32.const 3) (i32.const 256) (i32.const 14)))))
    (if (i32.and (call $is (local.get $stream) (i32.const 0x77)) (i32.eqz (call $stage (local.get $stream)))) (then
      (call $set_stage (local.get $stream) (i32.const 2))
      (drop (call $set_body (i32.const 1) (i32.const 0) (local.get $size) (i32.const 0) (i32.const 0)))
      (call $post (i32.load offset=16 (local.get $line)))
      (return (i32.const 1))))
    (i32.const 0))

  (func (export "proxy_on_response_body") (param $stream i32) (param $size i32) (param $end i32) (result i32)
    (if (global.get $is_relay) (then
      (return (call $relay_body (local.get $stream) (local.get $size) (local.get $end)))))
    (call $read (i32.const 1) (local.get $size))
    (if (i32.eq (call $stage (local.get $stream)) (i32.const 2)) (then
      (drop (call $resume (i32.const 1)))
      (return (i32.const 1))))
    (if (i32.eqz (local.get $size)) (then (return (i32.const 0))))
    (call $label_response)
    ;; An answer that is whole already, ending in "[DONE]\n\n", needs no pause.
    (if (i32.or (local.get $end)
          (i64.eq (i64.load offset=4194296 (local.get $size)) (i64.const 0x0a0a5d454e4f445b)))
      (then (return (i32.const 0))))
    (call $set_stage (local.get $stream) (i32.const 2))
    (call $post (local.get $stream))
    (i32.const 1))

  ;; The holder keeps back the end of the carrier's reply.
  (func (export "proxy_on_response_trailers") (param $stream i32) (param i32) (result i32)
    (i32.and (call $is (local.get $stream) (i32.const 0x68)) (call $stage (local.get $stream))))

  (func (export "proxy_on_queue_ready") (param i32) (param $queue i32) (local $stream i32)
    (drop (call $dequeue (local.get $queue) (i32.const 8) (i32.const 12)))
    (local.set $stream (i32.load (global.get $inbox)))
    (if (call $enter (local.get $stream)) (then (return)))
    (if (call $is (local.get $stream) (i32.const 0x63)) (then
      (drop (call $reply (i32.const 200) (i32.const 0) (i32.const 0) (i32.const 84) (i32.const 1)
        (i32.const 0) (i32.const 0) (i32.const -1)))
      (return)))
    (if (call $is (local.get $stream) (i32.const 0x61)) (then
      (i32.store8 offset=2 (call $line (local.get $stream)) (i32.const 1))
      (call $pass_on (local.get $stream))
      (if (i32.eqz (i32.load8_u offset=3 (call $line (local.get $stream)))) (then (return)))
      (drop (call $enter (local.get $stream)))))
    (drop (call $resume (i32.const 1))))

  (func (export "proxy_on_log") (param $stream i32)
    (if (i32.or (call $is (local.get $stream) (i32.const 0)) (call $is (local.get $stream) (i32.const 0x61))) (then
      (call $clock)
      (call $book_slot)
      (drop (call $set_property (i32.const 66) (i32.const 10) (i32.const 1024) (i32.const 1300)))))))
