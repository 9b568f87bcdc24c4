//! One stable sort for all types. Each use of the standard one adds about 6 KB to the module.

use core::cmp::Ordering;

pub fn sort_by<T>(items: &mut Vec<T>, compare: impl Fn(&T, &T) -> Ordering) {
    if items.len() < 2 {
        return;
    }
    let pair = |one, other| Some(compare(items.get(one)?, items.get(other)?));
    let places = sorted_places(items.len(), &pair);
    let mut unsorted: Vec<_> = items.drain(..).map(Some).collect();
    items.extend(places.into_iter().filter_map(|place| unsorted.get_mut(place)?.take()));
}

pub fn sort_by_key<T, K: Ord>(items: &mut Vec<T>, key: impl Fn(&T) -> K) {
    sort_by(items, |one, other| key(one).cmp(&key(other)));
}

fn sorted_places(count: usize, compare: &dyn Fn(usize, usize) -> Option<Ordering>) -> Vec<usize> {
    let mut places: Vec<_> = (0..count).collect();
    places.sort_by(|one, other| compare(*one, *other).unwrap_or(Ordering::Equal));
    places
}
