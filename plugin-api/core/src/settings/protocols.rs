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
        Self { ll: possible("LL"), ll128: possible("LL128") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
