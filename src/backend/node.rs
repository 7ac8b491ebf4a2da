//! Recorded work as back ends see it.

use super::Work;

/// One piece of a graph's work. A graph lists its nodes in an order in which they could run one by
/// one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// The work that the node runs.
    pub work: Work<'static>,
    /// The indices of the earlier nodes that must finish first, in ascending order.
    pub after: Vec<usize>,
}

/// Distributes a graph's nodes over at most `width` branches, each of which runs its nodes in
/// order, and returns the branch of each node. `after` gives each node's predecessors. Branches are
/// numbered in the order of their first use.
pub fn assign_branches<'a>(after: impl Iterator<Item = &'a [usize]>, width: usize) -> Vec<usize> {
    let mut tails = Vec::with_capacity(width);
    let place = |(node, after): (usize, &[usize])| {
        let follows = (0..tails.len()).filter(|&branch| after.contains(&tails[branch])).min();
        let oldest = || (0..tails.len()).min_by_key(|&branch| tails[branch]);
        match follows.or_else(|| oldest().filter(|_| tails.len() >= width)) {
            Some(branch) => {
                tails[branch] = node;
                branch
            }
            None => {
                tails.push(node);
                tails.len() - 1
            }
        }
    };
    after.enumerate().map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::assign_branches;

    #[test]
    fn branches_part_and_chains_stay() {
        let diamond: [&[usize]; 5] = [&[], &[0], &[0], &[2], &[1, 3]];
        assert_eq!(assign_branches(diamond.into_iter(), 4), [0, 0, 1, 1, 0]);
        assert_eq!(assign_branches(diamond.into_iter(), 1), [0; 5]);
        assert_eq!(assign_branches([&[][..]; 5].into_iter(), 2), [0, 1, 0, 1, 0]);
    }
}
