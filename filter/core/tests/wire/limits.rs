//! No input makes the readers grow.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tokenclock_core::wire::{Api, Operation, RequestScanner, StreamReader};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::invariants::{check_request, scan, summarise};
use crate::samples::{CHAT, SAMPLES, SSE};
use crate::sse_reader;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
thread_local!(static FREED_BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED_BYTES.set(FREED_BYTES.get().wrapping_add(layout.size()));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn a_stream_under_way_allocates_nothing() {
    for sample in SAMPLES.iter().filter(|sample| !sample.body.starts_with('[')) {
        let mut reader = StreamReader::new(sample.dialect, true, Some(sample.content_type), None);
        let events = sample.without_end().as_bytes();
        // The second reading may meet the longest event by the slow path, and keep it.
        reader.read(&events.repeat(2));
        let mut tokens = 0;
        let read = || {
            (1..50)
                .flat_map(|size| events.chunks(size * 40))
                .for_each(|piece| tokens += reader.read(piece).tokens)
        };
        assert!(allocations(read) <= 1, "{}", sample.dialect);
        assert_eq!(tokens, 49 * 3);
    }
    assert!(size_of::<StreamReader>() < 2048, "{}", size_of::<StreamReader>());
}

#[test]
fn a_stream_whose_events_repeat_frees_its_parser_and_still_reads_its_end() {
    let mut reader = sse_reader(Api::Chat);
    let (start, rest) = CHAT.body.split_at(CHAT.without_end().len());
    let before = FREED_BYTES.get();
    assert_eq!(reader.read(start.as_bytes()).tokens, 3);
    assert!(FREED_BYTES.get() - before > 600);
    assert_eq!(allocations(|| _ = reader.read(rest.as_bytes())), 1);
    assert!(reader.ended());
    assert_eq!(reader.usage().output, Some(3));
}

#[test]
fn a_5_mib_event_is_one_token_and_is_not_kept() {
    let mut reader = sse_reader(Api::Chat);
    let piece = "0123456789abcde\\n".repeat(4096);
    let read = || {
        reader.read(br#"data: {"choices":[{"delta":{"content":""#);
        assert!((0..80).all(|_| reader.read(piece.as_bytes()).progress));
        let end = reader.read(b"\"}}]}\n\n");
        assert_eq!((end.tokens, end.text_bytes), (1, 5 << 20));
    };
    assert_eq!(allocations(read), 0);
}

#[test]
fn a_large_prompt_is_not_kept() {
    let mut scanner = RequestScanner::new(Operation::of(Api::Chat));
    let message = r#"{"role":"user","content":"a \"quoted\" line\n"},"#.repeat(1000);
    let read = || {
        scanner.push(br#"{"messages":["#);
        (0..25).for_each(|_| scanner.push(message.as_bytes()));
        scanner.push(br#"{}],"stream":true}"#);
    };
    assert_eq!(allocations(read), 0);
    assert!(scanner.finish().streams);
}

#[test]
fn deep_nesting_is_skipped() {
    for (open, close) in [("[", "]"), (r#"{"content":"#, "}"), (r#"[{"x":"#, "}]")] {
        let deep = format!("{}0{}", open.repeat(10_000), close.repeat(10_000));
        let request = format!(r#"{{"messages":{deep},"model":"m"}}"#);
        assert_eq!(scan(Api::Chat, [request.as_bytes()]).model.as_deref(), Some("m"));
        check_request(Api::Chat, open.repeat(10_000).as_bytes(), 1000);

        let stream = format!("data: {{\"choices\":{deep}}}\n\n{}", CHAT.body);
        assert_eq!(summarise(Api::Chat, SSE, [stream.as_bytes()]).unwrap().tokens, 3);
    }
}
