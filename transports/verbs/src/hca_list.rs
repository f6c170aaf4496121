//! `NCCL_IB_HCA`: the ports to use, and the rail and plane of each.

use weft_core::Device;
use weft_core::settings::{NameFilter, Value};

/// Where a port lies in the network, as far as the user has said.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ids {
    pub rail: Option<u16>,
    pub plane: Option<u16>,
}

impl Ids {
    /// Reads the end of `name[:port[:rail[:plane]]]`.
    fn parse(entry: &str) -> Option<Self> {
        let mut fields = entry.split(':').skip(2).map(str::trim);
        let mut next = |limit: u16| match fields.next() {
            None | Some("" | "-1") => Some(None),
            Some(text) => text.parse().ok().filter(|&id| id < limit).map(Some),
        };
        Some(Self { rail: next(1 << 15)?, plane: next(Device::FUSED_PLANE)? })
    }
}

pub struct HcaList {
    pub filter: NameFilter,
    /// One for each of the filter's patterns.
    ids: Vec<Ids>,
}

impl HcaList {
    /// Those of the first entry that names the port.
    pub fn ids(&self, name: &str, port: u8) -> Ids {
        let mut entries = self.filter.patterns().iter().zip(&self.ids);
        let entry = entries.find(|(pattern, _)| pattern.matches(name, Some(port.into())));
        entry.map_or_else(Ids::default, |(_, ids)| *ids)
    }
}

impl Value for HcaList {
    fn parse(text: &str) -> Option<Self> {
        let filter = NameFilter::parse(text)?;
        let ids = filter.patterns().iter().map(|pattern| Ids::parse(&pattern.text));
        Some(Self { ids: ids.collect::<Option<_>>()?, filter })
    }

    fn expected() -> String {
        let planes = Device::FUSED_PLANE;
        format!(
            "{}; a rail is a number below 32768, and a plane below {planes}",
            NameFilter::expected()
        )
    }
}
