//! Running a proxy: changing it under live streams, and what happens when the filter fails.

mod aborts;
mod failure;
mod from_release;
mod gated;
mod live;
mod odd_messages;
mod twice;
mod updates;
