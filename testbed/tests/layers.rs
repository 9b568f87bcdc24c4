//! What users deploy and diagnose with does not depend on the lab.

use std::path::{Path, PathBuf};

const ALLOWED: [&str; 6] = ["deploy", "diagnose", "document", "http", "limits", "text"];

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// The crate's root also has the lab under its public names, such as `mock` and `envoy`, so this
/// goes by a list of what is allowed.
fn reaches_the_lab(line: &str) -> bool {
    let is_allowed = |path: &str| {
        let first = |path: &str| path.trim().split([':', ';', '}']).next().map(str::to_owned);
        let names = match path.strip_prefix('{') {
            Some(list) => list.split(',').map(first).collect(),
            None => vec![first(path)],
        };
        names.iter().flatten().all(|name| ALLOWED.contains(&name.as_str()))
    };
    line.contains("super::lab") || !line.split("crate::").skip(1).all(is_allowed)
}

#[test]
fn deploy_and_diagnose_use_nothing_of_the_lab() {
    assert!(
        reaches_the_lab("use crate::mock::Script;") && reaches_the_lab("use crate::{http, lab};")
    );
    for folder in ["deploy", "diagnose"] {
        let files = rust_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(folder));
        assert!(!files.is_empty(), "{folder} has no files");
        for file in files {
            let text = std::fs::read_to_string(&file).unwrap();
            assert_eq!(text.lines().find(|line| reaches_the_lab(line)), None, "{}", file.display());
        }
    }
}
