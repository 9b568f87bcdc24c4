//! A report as blocks of plain text and figures. Each renderer makes text safe at one place, so
//! nothing that builds a report has to.

pub mod html;
mod over_time;
mod plots;
pub mod terminal;
mod waterfall;

pub(super) use self::over_time::over_time;
pub use self::plots::{Plot, plots};
pub use self::waterfall::Waterfall;

#[derive(Clone)]
pub enum Block {
    Heading(String),
    Text(String),
    List(Vec<String>),
    /// The first column holds names, and the others figures. The first row is the header.
    Table(Vec<Vec<String>>),
    /// A title, and facts with their labels.
    Card(String, Vec<(&'static str, String)>),
    Waterfalls(Vec<Waterfall>),
    Plots(Vec<Plot>),
    /// Plots with one time axis, each under the one before.
    WidePlots(Vec<Plot>),
}

impl Block {
    pub fn heading(text: &str) -> Self {
        Self::Heading(text.into())
    }

    pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let header = header.iter().map(|&cell| cell.to_owned()).collect();
        Self::Table([header].into_iter().chain(rows).collect())
    }
}
