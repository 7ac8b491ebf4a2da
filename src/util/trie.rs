//! A persistent map, whose clones share all the nodes that they have in common.
//!
//! A queued launch keeps the version of a graph that it was given. So an update must make a new
//! version without copying the old one, and the driver must be told only what differs between the
//! two.

use std::sync::Arc;

const WIDTH: usize = 8;

/// A map from `u64` keys. The digits of a key, starting with the lowest, give the path to its node.
#[derive(Debug)]
pub(crate) struct Trie<T>(Option<Arc<Node<T>>>);

#[derive(Debug)]
struct Node<T> {
    value: Option<Arc<T>>,
    children: [Trie<T>; WIDTH],
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Clone for Trie<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for Node<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), children: self.children.clone() }
    }
}

/// Returns the index of the child that leads to `key`, and the remaining key within that child.
/// Returns `None` for key 0, whose value is in the node itself.
fn step(key: u64) -> Option<(usize, u64)> {
    let rest = key.checked_sub(1)?;
    Some((rest as usize % WIDTH, rest / WIDTH as u64))
}

impl<T> Trie<T> {
    pub(crate) fn get(&self, key: u64) -> Option<&T> {
        let node = self.0.as_ref()?;
        match step(key) {
            Some((child, rest)) => node.children[child].get(rest),
            None => node.value.as_deref(),
        }
    }

    /// Sets the value of `key`. This copies only the nodes on the key's path, and only those that
    /// another version shares.
    pub(crate) fn insert(&mut self, key: u64, value: T) {
        let empty = || Arc::new(Node { value: None, children: Default::default() });
        let node = Arc::make_mut(self.0.get_or_insert_with(empty));
        match step(key) {
            Some((child, rest)) => node.children[child].insert(rest, value),
            None => node.value = Some(Arc::new(value)),
        }
    }

    /// Returns the keys whose values do not come from the same call of `insert` in both maps, in no
    /// particular order.
    pub(crate) fn differences(&self, other: &Self) -> Vec<u64> {
        if self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr) {
            return Vec::new();
        }
        let value = |trie: &Self| trie.0.as_ref()?.value.as_ref().map(Arc::as_ptr);
        let mut keys = Vec::from_iter((value(self) != value(other)).then_some(0));
        let empty = Self::default();
        for index in 0..WIDTH {
            let [ours, theirs] =
                [self, other].map(|trie| trie.0.as_ref().map_or(&empty, |it| &it.children[index]));
            let within = ours.differences(theirs).into_iter();
            keys.extend(within.map(|rest| rest * WIDTH as u64 + index as u64 + 1));
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::Trie;

    #[test]
    fn a_version_keeps_its_values_and_differs_only_where_it_was_changed() {
        let mut old = Trie::default();
        (0..1000).for_each(|key| old.insert(key, key));
        let mut new = old.clone();
        let changed = [0, 1, 8, 9, 73, 999, 1 << 40];
        changed.into_iter().for_each(|key| new.insert(key, 5000));
        for key in (0..1100).chain([1 << 40]) {
            let before = Some(key).filter(|&key| key < 1000);
            assert_eq!(old.get(key).copied(), before);
            assert_eq!(new.get(key).copied(), changed.contains(&key).then_some(5000).or(before));
        }
        let mut found = old.differences(&new);
        found.sort_unstable();
        assert_eq!(found, changed);
        assert_eq!(Trie::default().differences(&old).len(), 1000);
    }
}
