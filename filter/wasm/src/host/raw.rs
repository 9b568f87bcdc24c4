//! The host calls that the SDK lacks, or wraps so that a refusal panics and kills the VM.

#![allow(unsafe_code, reason = "these are foreign functions")]

use proxy_wasm::types::{BufferType, MapType};
use tokenclock_core::client::Change;
use tokenclock_core::time::Instant;

const OK: u32 = 0;
const MONOTONIC: u32 = 1;

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    safe fn clock_time_get(clock: u32, precision: u64, nanos: &mut u64) -> u32;
}

type Text = *const u8;

#[link(wasm_import_module = "env")]
#[allow(clashing_extern_declarations)]
unsafe extern "C" {
    fn proxy_get_header_map_pairs(map: MapType, data: &mut *mut u8, len: &mut usize) -> u32;
    fn proxy_get_header_map_value(
        map: MapType,
        name: Text,
        n: usize,
        data: &mut *mut u8,
        len: &mut usize,
    ) -> u32;
    fn proxy_replace_header_map_value(
        map: MapType,
        name: Text,
        n: usize,
        value: Text,
        v: usize,
    ) -> u32;
    fn proxy_add_header_map_value(map: MapType, name: Text, n: usize, value: Text, v: usize)
    -> u32;
    fn proxy_remove_header_map_value(map: MapType, name: Text, n: usize) -> u32;
    fn proxy_set_buffer_bytes(
        buffer: BufferType,
        start: usize,
        size: usize,
        data: Text,
        n: usize,
    ) -> u32;
    fn proxy_get_property(path: Text, n: usize, data: &mut *mut u8, len: &mut usize) -> u32;
    fn proxy_set_property(path: Text, n: usize, value: Text, v: usize) -> u32;
}

/// The SDK has only the wall clock, which can jump.
pub fn now() -> Instant {
    let mut nanos = 0;
    clock_time_get(MONOTONIC, 0, &mut nanos);
    Instant::from_micros(nanos / 1000)
}

/// Takes over the bytes that a host call returns.
fn receive(call: impl FnOnce(&mut *mut u8, &mut usize) -> u32) -> Vec<u8> {
    let (mut data, mut len) = (core::ptr::null_mut(), 0);
    if call(&mut data, &mut len) != OK || data.is_null() {
        return Vec::new();
    }
    // SAFETY: the host has filled `len` bytes that it got from the SDK's allocator, as a `Vec`'s.
    unsafe { Vec::from_raw_parts(data, len, len) }
}

pub fn header_pairs(map: MapType) -> Vec<u8> {
    // SAFETY: the host writes only to the two references.
    receive(|data, len| unsafe { proxy_get_header_map_pairs(map, data, len) })
}

pub fn header_value(map: MapType, name: &str) -> Vec<u8> {
    // SAFETY: the host reads the name, and writes only to the two references.
    receive(|data, len| unsafe {
        proxy_get_header_map_value(map, name.as_ptr(), name.len(), data, len)
    })
}

pub fn add_header(map: MapType, name: &str, value: &[u8]) {
    // SAFETY: each pointer comes with the length of its slice, and the host only reads.
    unsafe {
        proxy_add_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len())
    };
}

pub fn change_header(map: MapType, change: &Change) {
    // SAFETY: each pointer comes with the length of its string, and the host only reads.
    unsafe {
        match change {
            Change::Set(name, to) => {
                proxy_replace_header_map_value(
                    map,
                    name.as_ptr(),
                    name.len(),
                    to.as_ptr(),
                    to.len(),
                );
            }
            Change::Add(name, to) => add_header(map, name, to.as_bytes()),
            Change::Remove(name) => {
                proxy_remove_header_map_value(map, name.as_ptr(), name.len());
            }
        }
    }
}

/// Replaces the first `size` bytes of a buffer, or appends to it if `start` is past its end. Says
/// whether Envoy did, which can do nothing else.
pub fn set_buffer(buffer: BufferType, start: usize, size: usize, with: &[u8]) -> bool {
    // SAFETY: the pointer comes with the length of its slice, and the host only reads.
    unsafe { proxy_set_buffer_bytes(buffer, start, size, with.as_ptr(), with.len()) == OK }
}

pub fn property(path: &str) -> Vec<u8> {
    // SAFETY: the host reads the path, and writes only to the two references.
    receive(|data, len| unsafe { proxy_get_property(path.as_ptr(), path.len(), data, len) })
}

pub fn set_property(name: &str, value: &str) -> bool {
    // SAFETY: each pointer comes with the length of its string, and the host only reads.
    unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) == OK }
}
