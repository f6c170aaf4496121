use std::{net::IpAddr, path::PathBuf, time::Duration};

/// The type of a setting.
pub trait Value: Sized {
    /// Parses trimmed text, in any letter case.
    fn parse(text: &str) -> Option<Self>;
    /// Completes the sentence "expected ...".
    fn expected() -> String;
}

/// A whole number from `MIN` to `MAX`, in decimal or after `0x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> Value for Count<MIN, MAX> {
    fn parse(text: &str) -> Option<Self> {
        let count = match text.to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => usize::from_str_radix(digits, 16),
            None => text.parse(),
        };
        count.ok().filter(|count| (MIN..=MAX).contains(count)).map(Self)
    }

    fn expected() -> String {
        format!("a number from {MIN} to {MAX}")
    }
}

/// A size from `MIN` to `MAX` bytes. `K`, `KB` and `KiB` all mean 1024, as they do in nccl-tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> Value for Bytes<MIN, MAX> {
    fn parse(text: &str) -> Option<Self> {
        let (number, unit) = split_unit(text)?;
        let shift = match unit.as_str() {
            "" | "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            _ => return None,
        };
        let bytes = number * f64::from(1 << shift);
        let valid = bytes.fract() == 0.0 && (MIN as f64..=MAX as f64).contains(&bytes);
        valid.then_some(Self(bytes as usize))
    }

    fn expected() -> String {
        format!("a size from {} to {}", with_unit(MIN), with_unit(MAX))
    }
}

fn with_unit(bytes: usize) -> String {
    [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes != 0 && bytes.trailing_zeros() >= *shift)
        .map_or_else(|| bytes.to_string(), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

fn split_unit(text: &str) -> Option<(f64, String)> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some((number.trim_end().parse().ok()?, unit.to_ascii_lowercase()))
}

impl Value for Duration {
    fn parse(text: &str) -> Option<Self> {
        let (number, unit) = split_unit(text)?;
        let seconds = match unit.as_str() {
            "us" => 1e-6,
            "ms" => 1e-3,
            "" | "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        // The bound keeps sums of times from overflowing.
        let valid = number > 0.0 && number * seconds <= f64::from(u32::MAX);
        valid.then(|| Duration::from_secs_f64(number * seconds))
    }

    fn expected() -> String {
        "a time above zero, in seconds or with a unit (us, ms, s, min, h)".into()
    }
}

impl Value for bool {
    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "on" | "true" | "yes" => Some(true),
            "0" | "off" | "false" | "no" => Some(false),
            _ => None,
        }
    }

    fn expected() -> String {
        "on or off (1 or 0)".into()
    }
}

/// `None` when unset or `auto`.
impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Option<Self> {
        if text.is_empty() || text.eq_ignore_ascii_case("auto") {
            return Some(None);
        }
        T::parse(text).map(Some)
    }

    fn expected() -> String {
        format!("auto, or {}", T::expected())
    }
}

impl Value for String {
    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn expected() -> String {
        "any text".into()
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn expected() -> String {
        "a path".into()
    }
}

impl Value for IpAddr {
    fn parse(text: &str) -> Option<Self> {
        text.trim_matches(['[', ']']).parse().ok()
    }

    fn expected() -> String {
        "an IPv4 or IPv6 address".into()
    }
}

/// An inclusive range of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    /// The lowest port.
    pub first: u16,
    /// The highest port.
    pub last: u16,
}

impl Value for PortRange {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (0 < first && first <= last).then_some(Self { first, last })
    }

    fn expected() -> String {
        "a port or a range of ports, such as 40000-40063".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_as_people_write_them() {
        type Size = Bytes<1, { 1 << 30 }>;
        for text in ["4M", "4MiB", "4 mb", "4096k", "4194304", "4.0M"] {
            assert_eq!(Size::parse(text), Some(Bytes(4 << 20)), "{text}");
        }
        for text in ["", "M", "-1", "0", "2G", "4X", "0.3", "1e3", "nan", "4é"] {
            assert_eq!(Size::parse(text), None, "{text}");
        }
        assert_eq!(Size::expected(), "a size from 1 to 1GiB");
    }

    #[test]
    fn times_are_seconds_unless_they_say_otherwise() {
        assert_eq!(Duration::parse("90"), Duration::parse("1.5 MIN"));
        assert_eq!(Duration::parse("250ms"), Some(Duration::from_millis(250)));
        for text in ["0", "-1", "soon", "99999999999999999999999h"] {
            assert_eq!(Duration::parse(text), None, "{text}");
        }
    }

    #[test]
    fn port_ranges_are_ordered_and_above_zero() {
        assert_eq!(PortRange::parse("10 - 12"), Some(PortRange { first: 10, last: 12 }));
        assert_eq!(PortRange::parse("7"), Some(PortRange { first: 7, last: 7 }));
        for text in ["12-10", "0-5", "1-70000", "1-"] {
            assert_eq!(PortRange::parse(text), None, "{text}");
        }
    }
}
