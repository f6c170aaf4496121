use super::Env;

/// NCCL cuts each protocol's buffer into this many slots, and receives into one at a time.
const STEPS: usize = 8;
const LL_BUFFER: usize = 512 << 10;
const LL128_BUFFER: usize = 4800 << 10;

/// Which of NCCL's flag-polling protocols `NCCL_PROTO` leaves possible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocols {
    /// The GPU may poll 8-byte words.
    pub ll: bool,
    /// The GPU may poll 128-byte lines.
    pub ll128: bool,
}

impl Protocols {
    /// Errs towards "possible": a list with rules for single collectives rules nothing out.
    pub fn read(env: &Env) -> Self {
        let list = env.raw("NCCL_PROTO");
        let possible = |protocol: &str| match list {
            Some(list) if !list.contains([':', ';']) => {
                let mut names = list.trim_start_matches('^').split(',');
                names.any(|name| name.eq_ignore_ascii_case(protocol)) != list.starts_with('^')
            }
            _ => true,
        };
        let ll = possible("LL") || Self::gives_sends_ll(env).is_some();
        Self { ll, ll128: possible("LL128") }
    }

    /// Whether the GPU may read any buffer while it fills.
    pub fn polls_flags(self) -> bool {
        self.ll || self.ll128
    }

    /// The longest receive into host memory that the GPU may read while it fills, or 0.
    ///
    /// `memcpy` and the kernel store in no promised order, so such a receive must be filled by
    /// [`copy_in_order`](crate::copy_in_order). NCCL uses LL128 on host memory only if
    /// `NCCL_PROTO` asks for it, as a list that starts with `^` does by not naming it.
    pub fn longest_polled_receive(env: &Env) -> usize {
        let Self { ll, ll128 } = Self::read(env);
        let slot = |is_used: bool, setting: &str, usual: usize| {
            let given = env.get(setting).and_then(|text| usize::try_from(nccl_integer(text)).ok());
            let buffer = given.filter(|&bytes| bytes > 0).unwrap_or(usual);
            if is_used { buffer / STEPS } else { 0 }
        };
        let ll128_is_forced = ll128 && env.get("NCCL_PROTO").is_some();
        slot(ll, "NCCL_LL_BUFFSIZE", LL_BUFFER).max(slot(
            ll128_is_forced,
            "NCCL_LL128_BUFFSIZE",
            LL128_BUFFER,
        ))
    }

    /// The variable, if any, under which sends and receives use LL whatever `NCCL_PROTO` says.
    pub fn gives_sends_ll(env: &Env) -> Option<&'static str> {
        let is_set = |(name, to_zero): &(&str, bool)| {
            env.raw(name).is_some_and(|value| (nccl_integer(value) == 0) == *to_zero)
        };
        let settings =
            [("NCCL_ALLOC_P2P_NET_LL_BUFFERS", false), ("NCCL_NET_SHARED_BUFFERS", true)];
        settings.into_iter().find(is_set).map(|(name, _)| name)
    }
}

/// A number as NCCL reads it: `strtoll` in any base, with no regard to what follows the digits.
/// Text with no digits is 0.
pub fn nccl_integer(text: &str) -> i64 {
    let text = std::ffi::CString::new(text).unwrap_or_default();
    // SAFETY: the text is terminated, and the end pointer may be null.
    unsafe { libc::strtoll(text.as_ptr(), std::ptr::null_mut(), 0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polled_receives_follow_the_protocols_and_their_buffers() {
        for (settings, longest) in [
            (&[][..], 64 << 10),
            (&[("NCCL_PROTO", "Simple")], 0),
            (&[("NCCL_PROTO", "^LL")], 600 << 10),
            (&[("NCCL_PROTO", "LL,Simple"), ("NCCL_LL_BUFFSIZE", "0x100000")], 128 << 10),
            (&[("NCCL_PROTO", "LL128"), ("NCCL_LL128_BUFFSIZE", "-2")], 600 << 10),
            (&[("NCCL_LL128_BUFFSIZE", "99999999")], 64 << 10),
        ] {
            let env = settings.iter().fold(Env::default(), |env, (name, it)| env.with(name, it));
            assert_eq!(Protocols::longest_polled_receive(&env), longest, "{settings:?}");
        }
    }

    #[test]
    fn buffers_for_sends_bring_ll_back() {
        for (name, value, ll) in [
            ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1", true),
            ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "0", false),
            ("NCCL_NET_SHARED_BUFFERS", "0", true),
            ("NCCL_NET_SHARED_BUFFERS", "0x0", true),
            ("NCCL_NET_SHARED_BUFFERS", "true", true),
            ("NCCL_NET_SHARED_BUFFERS", "1", false),
        ] {
            let env = Env::default().with("NCCL_PROTO", "Simple").with(name, value);
            assert_eq!(Protocols::read(&env), Protocols { ll, ll128: false }, "{name}={value}");
        }
    }

    #[test]
    fn only_a_plain_list_rules_a_protocol_out() {
        for (list, ll, ll128) in [
            ("", true, true),
            ("simple", false, false),
            ("LL,Simple", true, false),
            ("^LL128", true, false),
            ("^ll,ll128", false, false),
            ("Simple;allreduce:LL128", true, true),
        ] {
            let env = Env::default().with("NCCL_PROTO", list);
            assert_eq!(Protocols::read(&env), Protocols { ll, ll128 }, "{list}");
        }
    }
}
