//! Headers as the proxy hands them over: names in lower case, values of any bytes.

/// The longest text from a client or a backend that a timeline keeps.
const LONGEST_LABEL: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct Headers<'a>(pub Vec<(&'a str, &'a [u8])>);

impl<'a> Headers<'a> {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |(other, _)| *other == name).map(|(_, value)| *value)
    }

    pub fn get(&self, name: &str) -> Option<&'a [u8]> {
        self.all(name).next()
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.get(name)?).ok().map(str::trim_ascii)
    }

    pub fn decimal(&self, name: &str) -> Option<f64> {
        decimal(self.text(name)?)
    }

    pub fn number<T: core::str::FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    /// The first of these headers that is present, made fit for a timeline.
    pub fn label(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.get(name)).map(label)
    }

    /// The request's path, without the query.
    pub fn path(&self) -> &'a [u8] {
        let path = self.get(":path").unwrap_or_default();
        path.split(|&byte| byte == b'?').next().unwrap_or(path)
    }
}

/// As `str::contains`, whose search takes longer to set up than a header takes to read.
pub(crate) fn contains(text: &str, part: &str) -> bool {
    text.as_bytes().windows(part.len().max(1)).any(|window| window.iter().eq(part.as_bytes()))
}

/// A finite number that is not negative.
pub fn decimal(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// Any bytes, as text of bounded length.
pub fn label(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..LONGEST_LABEL).unwrap_or(bytes)).into_owned()
}
