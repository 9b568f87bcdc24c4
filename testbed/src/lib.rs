//! The testbed: everything that runs, measures and explains the filter.
//!
//! | Folder | For | Commands |
//! |---|---|---|
//! | `deploy` | Putting the filter in front of real servers | `generate`, `check`, `up`, `status` |
//! | `diagnose` | Finding out why a server is slow | `probe`, `report` |
//! | `lab` | Trying the filter on mock servers | `mock`, `demo`, `bench`, and the tests |
//!
//! `lab` builds on the other two, and they use nothing of it. The folders are private: `released`
//! gives the public paths.

mod deploy;
mod diagnose;
pub mod document;
pub mod http;
mod lab;
mod limits;
mod released;
mod text;

pub use released::*;
