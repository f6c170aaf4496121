//! `NCCL_IB_ADDR_FAMILY` and `NCCL_IB_ADDR_RANGE`: which addresses a RoCE port prefers.

use std::net::IpAddr;
use weft_core::settings::Value;

#[derive(Clone, Copy)]
pub struct Family {
    pub is_ipv4: bool,
}

impl Value for Family {
    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_uppercase().as_str() {
            "AF_INET" => Some(Self { is_ipv4: true }),
            "AF_INET6" => Some(Self { is_ipv4: false }),
            _ => None,
        }
    }

    fn expected() -> String {
        "AF_INET or AF_INET6".into()
    }
}

/// The addresses that share their first `bits` with `base`.
#[derive(Clone, Copy)]
pub struct Range {
    base: IpAddr,
    bits: u32,
}

impl Range {
    pub fn contains(self, ip: IpAddr) -> bool {
        let shared = match (self.base, ip) {
            (IpAddr::V4(base), IpAddr::V4(ip)) => (base.to_bits() ^ ip.to_bits()).leading_zeros(),
            (IpAddr::V6(base), IpAddr::V6(ip)) => (base.to_bits() ^ ip.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.bits
    }
}

impl Value for Range {
    fn parse(text: &str) -> Option<Self> {
        let (base, bits) = text.split_once('/')?;
        let (base, bits) = (IpAddr::parse(base)?, bits.parse().ok()?);
        (bits <= if base.is_ipv4() { 32 } else { 128 }).then_some(Self { base, bits })
    }

    fn expected() -> String {
        "a subnet, such as 10.1.0.0/16".into()
    }
}
