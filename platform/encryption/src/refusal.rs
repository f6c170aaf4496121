//! Why a listener turns a caller away, in the same words at every listener.

/// A listener's reason to refuse a caller.
///
/// It travels in the clear, since the two share no key. So it may end an attempt to connect, but
/// must never make a caller try again without its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Refusal {
    /// The listener has a key, and the caller has none.
    KeyNeeded = 1,
    /// The caller has a key, and the listener has none.
    NoKey = 2,
    /// Each has a key of its own.
    OtherKey = 3,
}

impl Refusal {
    /// The byte on the wire. It is never 0, which a protocol can use for consent.
    pub fn to_byte(self) -> u8 {
        self as u8
    }

    /// The refusal that `byte` stands for, if any.
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::KeyNeeded, Self::NoKey, Self::OtherKey].into_iter().find(|it| it.to_byte() == byte)
    }

    /// What the refused caller tells its user.
    pub fn for_caller(self) -> &'static str {
        match self {
            Self::KeyNeeded => {
                "the peer has a key and this process has none; set WEFT_KEY_FILE here to a copy \
                 of the peer's key file"
            }
            Self::NoKey => {
                "this process has a key and the peer has none; set WEFT_KEY_FILE there to a copy \
                 of this key file"
            }
            Self::OtherKey => {
                "the peer has another key; WEFT_KEY_FILE must name a copy of the same file on \
                 every host, and if it does, the path changes bytes"
            }
        }
    }

    /// What the listener tells its user.
    pub fn for_listener(self) -> &'static str {
        match self {
            Self::KeyNeeded => {
                "this process has a key and the caller has none; if it belongs to the job, set \
                 WEFT_KEY_FILE there to a copy of this key file"
            }
            Self::NoKey => {
                "the caller has a key and this process has none; if it belongs to the job, set \
                 WEFT_KEY_FILE here to a copy of its key file"
            }
            Self::OtherKey => {
                "the caller has another key; if it belongs to the job, WEFT_KEY_FILE must name a \
                 copy of the same file on every host"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_bytes_are_refusals_and_each_names_the_setting() {
        let refusals: Vec<_> = (0..=u8::MAX).filter_map(Refusal::from_byte).collect();
        assert_eq!(refusals.iter().map(|it| it.to_byte()).collect::<Vec<_>>(), [1, 2, 3]);
        for refusal in refusals {
            assert!(refusal.for_caller().contains(crate::KEY_FILE));
            assert!(refusal.for_listener().contains(crate::KEY_FILE));
        }
    }
}
