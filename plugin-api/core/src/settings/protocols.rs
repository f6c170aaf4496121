use super::Env;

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
        // NCCL reads this variable too, and strips no quotes or spaces.
        let list = env.0.get("NCCL_PROTO").filter(|list| !list.is_empty());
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

    /// The variable, if any, under which sends and receives use LL whatever `NCCL_PROTO` says.
    pub fn gives_sends_ll(env: &Env) -> Option<&'static str> {
        let is_set = |(name, to_zero): &(&str, bool)| {
            env.get(name).is_some_and(|value| (value == "0") == *to_zero)
        };
        let settings =
            [("NCCL_ALLOC_P2P_NET_LL_BUFFERS", false), ("NCCL_NET_SHARED_BUFFERS", true)];
        settings.into_iter().find(is_set).map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_for_sends_bring_ll_back() {
        for (name, value, ll) in [
            ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1", true),
            ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "0", false),
            ("NCCL_NET_SHARED_BUFFERS", "0", true),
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
