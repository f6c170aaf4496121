use super::Value;

/// One entry of a [`NameFilter`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamePattern {
    /// The entry as written, with any `:port` after the name.
    pub text: String,
    exact: bool,
}

impl NamePattern {
    /// Whether the entry names this interface, or this `port` of this card.
    pub fn matches(&self, name: &str, port: Option<u32>) -> bool {
        // Only cards have ports. In an interface's name, a colon marks an alias.
        let mut parts = self.text.splitn(if port.is_some() { 3 } else { 1 }, ':');
        let wanted = parts.next().unwrap_or_default();
        let wanted_port = parts.next().and_then(|port| port.trim().parse().ok());
        let same_name = if self.exact { name == wanted } else { name.starts_with(wanted) };
        same_name && (wanted_port.is_none() || wanted_port == port)
    }
}

/// A list in the grammar of `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`: prefixes between commas, after
/// an optional `^` that negates the list and an optional `=` that makes every match exact.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameFilter {
    negated: bool,
    patterns: Vec<NamePattern>,
}

impl NameFilter {
    /// The list as NCCL itself reads it, where spaces, quotes and repeated marks are parts of names.
    pub fn verbatim(text: &str) -> Self {
        let (negated, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let entries = text.split(',').filter(|entry| !entry.is_empty());
        let patterns = entries.map(|entry| NamePattern { text: entry.into(), exact }).collect();
        Self { negated, patterns }
    }

    /// Whether the list allows this interface, or this `port` of this card.
    pub fn allows(&self, name: &str, port: Option<u32>) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name, port)) != self.negated
    }

    /// Whether the list names what to leave out.
    pub fn is_negated(&self) -> bool {
        self.negated
    }

    /// The entries.
    pub fn patterns(&self) -> &[NamePattern] {
        &self.patterns
    }
}

impl Value for NameFilter {
    fn parse(text: &str) -> Option<Self> {
        let negated = text.starts_with('^');
        let text = text.trim_start_matches('^').trim_start();
        let exact = text.starts_with('=');
        let patterns: Vec<_> = text
            .split(',')
            // People repeat the leading marks on each entry, and no name starts with one.
            // Without a first `^`, a later one must not select what it was meant to exclude.
            .map(|entry| entry.trim().trim_start_matches(|c| c == '=' || (c == '^' && negated)))
            .map(str::trim_start)
            .filter(|entry| !entry.is_empty())
            .map(|entry| NamePattern { text: entry.into(), exact })
            .collect();
        (!patterns.is_empty()).then_some(Self { negated, patterns })
    }

    fn expected() -> String {
        "name prefixes between commas, after ^ to exclude them or = to match exactly".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interface_lists_follow_nccl() {
        for (list, expected) in [
            ("eth1", "eth1 eth10 eth1.7 eth1:0"),
            ("=eth1", "eth1"),
            ("=eth1:0", "eth1:0"),
            ("^=eth1", "eth10 eth1.7 eth1:0 ib0"),
            ("^eth", "ib0"),
            ("=eth1, eth10,", "eth1 eth10"),
            ("eth10,^ib", "eth10"),
            ("^eth10,^ib", "eth1 eth1.7 eth1:0"),
        ] {
            let filter = NameFilter::parse(list).unwrap();
            let names = ["eth1", "eth10", "eth1.7", "eth1:0", "ib0"];
            let allowed: Vec<_> = names.into_iter().filter(|n| filter.allows(n, None)).collect();
            assert_eq!(allowed.join(" "), expected, "{list}");
        }
        assert_eq!(NameFilter::parse("^,"), None);
    }

    #[test]
    fn card_lists_take_a_port_and_ignore_rail_and_plane() {
        let filter = NameFilter::parse("=mlx5_1:2:0:1,mlx5_3").unwrap();
        assert!(filter.allows("mlx5_1", Some(2)) && filter.allows("mlx5_3", Some(1)));
        assert!(!filter.allows("mlx5_1", Some(1)) && !filter.allows("mlx5_11", Some(2)));
    }
}
