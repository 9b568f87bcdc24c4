//! Any bytes, as a configuration and as a duration.

#![no_main]

use tokenclock_core::config::{Config, parse_duration, show_duration};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match Config::parse(input) {
        Ok(config) => {
            assert!(config.effective().is_object());
            assert_eq!(config.rules.last().map(|rule| rule.name.as_str()), Some("default"));
            config.needs_held_headers();
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
    if let Ok(Some(duration)) = str::from_utf8(input).map(parse_duration) {
        assert_eq!(parse_duration(&show_duration(duration)), Some(duration));
    }
});
