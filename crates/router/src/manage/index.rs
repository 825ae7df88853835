//! Sorting and paging for lists. An [`Index`] keeps its keys in every supported order, so that
//! serving a page needs no sorting.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

use super::figures::Figures;

/// The order of a list. Every order except `Name` puts the highest value first, and breaks ties by
/// name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    /// By name, ignoring case.
    #[default]
    Name,
    /// By the number of messages.
    Depth,
    /// By the age of the oldest message.
    Age,
    /// By the sum of the enqueue and delivery rates.
    Rate,
    /// By the number of consumers.
    Consumers,
}

/// A request for one page of a list.
#[derive(Clone, Debug)]
pub struct ListQuery {
    /// Only the items whose name contains this text are listed. Case, surrounding white space and
    /// a leading `/queue/` or `/topic/` are ignored.
    pub search: String,
    /// The order of the list.
    pub sort: Sort,
    /// Whether the order is reversed.
    pub reverse: bool,
    /// The number of items to skip, which is the `next` of the previous page.
    pub offset: usize,
    /// The largest number of items to return. The default is 100, and at most 1,000 are returned.
    pub limit: usize,
    /// Whether to count the whole list, even if that means scanning it.
    pub needs_total: bool,
}

/// One page of a list.
#[derive(Clone, Debug)]
pub struct Page<T> {
    /// The items on this page.
    pub items: Vec<T>,
    /// The offset of the next page, if there is one.
    pub next: Option<usize>,
    /// The length of the whole list, if it is known without scanning the list.
    pub total: Option<usize>,
}

const SORTS: usize = Sort::Consumers as usize + 1;

/// A set of keys that is kept sorted in every [`Sort`] order.
pub(super) struct Index<K> {
    /// For each key, its name in lower case and its rank in each order.
    entries: HashMap<K, (Arc<str>, [u64; SORTS])>,
    orders: [Order<K>; SORTS],
}

type Order<K> = BTreeSet<(Reverse<u64>, Arc<str>, K)>;

impl ListQuery {
    const MAX_LIMIT: usize = 1000;

    pub(super) fn limit(&self) -> usize {
        self.limit.clamp(1, Self::MAX_LIMIT)
    }

    /// Returns the text to look for in lower-case names. It may have been pasted from an address.
    pub(super) fn search_text(&self) -> String {
        let search = self.search.trim().to_lowercase();
        let bare =
            ["/queue/", "/topic/"].into_iter().find_map(|prefix| search.strip_prefix(prefix));
        bare.unwrap_or(&search).into()
    }

    /// Returns the requested page of the sorted iterator `all`. `total` is its length, if known.
    pub(super) fn page<T>(&self, all: impl Iterator<Item = T>, total: Option<usize>) -> Page<T> {
        let mut rest = all.fuse();
        let skipped = rest.by_ref().take(self.offset).count();
        let items: Vec<_> = rest.by_ref().take(self.limit()).collect();
        let end = skipped + items.len();
        let next = rest.next().map(|_| end);
        let total = total.or_else(|| match next {
            Some(_) => self.needs_total.then(|| end + 1 + rest.count()),
            None => Some(end),
        });
        Page { items, next, total }
    }
}

impl Default for ListQuery {
    fn default() -> Self {
        Self {
            search: String::new(),
            sort: Sort::Name,
            reverse: false,
            offset: 0,
            limit: 100,
            needs_total: false,
        }
    }
}

impl<T> Page<T> {
    pub(super) fn filter_map<U>(self, convert: impl FnMut(T) -> Option<U>) -> Page<U> {
        let Self { items, next, total } = self;
        Page { items: items.into_iter().filter_map(convert).collect(), next, total }
    }
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self { entries: HashMap::default(), orders: Default::default() }
    }
}

impl<K: Clone + Ord + Hash> Index<K> {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Returns the name of `key` in lower case.
    pub(super) fn name(&self, key: &K) -> Option<&str> {
        self.entries.get(key).map(|(name, _)| &**name)
    }

    /// Adds `key`, or updates its position in each order.
    pub(super) fn set(&mut self, key: &K, name: impl FnOnce() -> String, figures: &Figures) {
        let mut is_new = false;
        let (name, ranks) = self.entries.entry(key.clone()).or_insert_with(|| {
            is_new = true;
            (name().to_lowercase().into(), [0; SORTS])
        });
        for ((order, old), new) in self.orders.iter_mut().zip(ranks).zip(ranks_of(figures)) {
            if is_new || *old != new {
                let mut entry = (Reverse(*old), Arc::clone(name), key.clone());
                order.remove(&entry);
                (entry.0, *old) = (Reverse(new), new);
                order.insert(entry);
            }
        }
    }

    pub(super) fn remove(&mut self, key: &K) {
        let Some((name, ranks)) = self.entries.remove(key) else { return };
        for (order, rank) in self.orders.iter_mut().zip(ranks) {
            order.remove(&(Reverse(rank), Arc::clone(&name), key.clone()));
        }
    }

    /// Returns the keys whose names contain `search`, in the given order.
    pub(super) fn keys(
        &self,
        sort: Sort,
        reverse: bool,
        search: &str,
    ) -> impl Iterator<Item = &K> + use<'_, K> {
        let (mut order, search) = (self.orders[sort as usize].iter(), search.to_lowercase());
        let entries =
            std::iter::from_fn(move || if reverse { order.next_back() } else { order.next() });
        entries.filter(move |(_, name, _)| name.contains(&search)).map(|(.., key)| key)
    }

    /// Returns a page of the keys that pass the filter `visible`, or of all keys without a filter.
    pub(super) fn page(&self, query: &ListQuery, visible: Option<impl Fn(&K) -> bool>) -> Page<&K> {
        let search = query.search_text();
        let total = (visible.is_none() && search.is_empty()).then(|| self.len());
        let keys = self.keys(query.sort, query.reverse, &search);
        query.page(keys.filter(|key| visible.as_ref().is_none_or(|is| is(key))), total)
    }
}

/// Returns the rank of these figures in each order, indexed by [`Sort`].
fn ranks_of(figures: &Figures) -> [u64; SORTS] {
    let age = figures.oldest_arrived.map_or(0, |arrived| u64::MAX - arrived.unsigned_abs());
    let rate = (figures.rates.enqueued + figures.rates.delivered) * 1000.0;
    [0, figures.messages as u64, age, rate as u64, figures.consumers as u64]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn pages_add_up_to_the_sorted_list(
            steps in prop::collection::vec((0..30u8, prop::option::of(0..4usize)), 0..80),
            limit in 1..8usize,
            needs_total: bool,
        ) {
            let (mut index, mut depths) = (Index::default(), BTreeMap::new());
            for (key, depth) in steps {
                if let Some(messages) = depth {
                    let figures = Figures { messages, ..Figures::default() };
                    index.set(&key, || format!("Q{key:02}"), &figures);
                    depths.insert(key, messages);
                } else {
                    index.remove(&key);
                    depths.remove(&key);
                }
            }
            let mut expected: Vec<_> = depths.keys().filter(|key| **key / 10 == 1).collect();
            expected.sort_by_key(|key| Reverse(depths[key]));

            let (mut found, mut next) = (Vec::<&u8>::new(), Some(0));
            while let Some(offset) = next {
                let (search, sort) = (" /queue/Q1 ".into(), Sort::Depth);
                let query =
                    ListQuery { search, sort, reverse: false, offset, limit, needs_total };
                let page = index.page(&query, None::<fn(&u8) -> bool>);
                prop_assert!(page.total.map_or(!needs_total, |total| total == expected.len()));
                found.extend(page.items);
                next = page.next;
            }
            prop_assert_eq!(found, expected);
        }
    }
}
