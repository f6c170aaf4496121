//! The variables that `weft run` adds on a host with EFA or Slingshot.

use crate::child::{self, Supervised};
use crate::doctor::Config;
use crate::exit::{Result, Status};
use crate::output::{self, Output};
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use weft_core::Env;

/// Starting CUDA on a cold host with eight GPUs can take most of a minute.
const PATIENCE: Duration = Duration::from_secs(120);

/// Those that `config` lacks. On other hosts there are none, and nothing is loaded to find that out.
pub fn variables(config: &Config, library: &Path) -> Vec<(String, OsString)> {
    if !weft_bundle::may_have_defaults(&config.env()) {
        return Vec::new();
    }
    // Values in the environment reach every release of NCCL, and the env plugin only 2.28 and later.
    let found = probe().unwrap_or_else(|cause| {
        output::note(&format!(
            "the job starts without this host's defaults, since finding them {cause}; run `weft \
             doctor`"
        ));
        Vec::new()
    });
    let mut variables: Vec<_> = found.into_iter().map(|(name, it)| (name, it.into())).collect();
    // The plugin sees what this cannot, such as a libfabric that the job's script puts on the path.
    if config.raw("NCCL_ENV_PLUGIN").is_none() && !weft_bundle::has_other_env_plugin() {
        variables.push(("NCCL_ENV_PLUGIN".into(), library.into()));
    }
    variables
}

/// Asks a child, so that the job inherits nothing from CUDA or libfabric.
fn probe() -> std::result::Result<Vec<(String, String)>, String> {
    let supervised = child::this_program().and_then(|mut command| {
        child::supervise(command.args(["run", "--probe-defaults"]), PATIENCE)
    });
    let Supervised { answer, abnormal_end, .. } =
        supervised.map_err(|failure| format!("failed: {}", failure.message))?;
    answer.ok_or_else(|| abnormal_end.unwrap_or_default())
}

/// The child's side of [`probe`].
pub fn answer_probe(output: &mut Output) -> Result<Status> {
    output.reserve_stdout();
    // SAFETY: nothing has started a thread yet.
    unsafe { Config::read_quietly().apply() };
    let missing = weft_bundle::missing_defaults(&Env::capture());
    let pairs: Vec<_> = missing.iter().map(|default| (default.name, default.value)).collect();
    child::answer_and_exit(pairs, output)
}
