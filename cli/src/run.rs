//! `weft run`: becomes a command, with Weft selected.

use crate::defaults;
use crate::doctor::Config;
use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, io};

pub const LIBRARY: &str = "libnccl-net-weft.so";
/// NCCL ignores a longer entry of `NCCL_NET_PLUGIN`.
pub const MAX_PLUGIN_NAME: usize = 254;

/// Rust's runtime ignores SIGPIPE before `main` and resets it in `exec`, so only a constructor can
/// see what our parent chose.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: all zeros is a valid action, and with no new one the call only reads.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            action
        };
        SIGPIPE_WAS_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Run a command with NCCL set to use Weft
///
/// Sets NCCL_NET_PLUGIN to the library beside this program, NCCL_NET=weft so that falling back is
/// an error, and NCCL_NET_PLUGIN_REF_COUNT=1 so that the library stays loaded. Unless the
/// environment or an nccl.conf sets them, it also sets NCCL_DEBUG=WARN to show warnings,
/// NCCL_COLLNET_ENABLE=1 to let Weft reduce on the hosts, and on EFA and Slingshot what the fabric
/// needs, such as NCCL_PROTO for GPUDirect. The command replaces this process, so signals and the
/// exit status are its own. With --json, prints the command and those variables instead of running
/// it.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft run -- torchrun --nproc-per-node 8 train.py
  srun weft run -- python train.py

NCCL before 2.21 takes no path: set NCCL_NET_PLUGIN=weft and LD_LIBRARY_PATH instead.")]
pub struct Args {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    /// Try the fabric in this process, and only say which variables it needs
    #[arg(long, hide = true, exclusive = true)]
    probe_defaults: bool,
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    if args.probe_defaults {
        return defaults::answer_probe(output);
    }
    let library = find_library().map_err(Failure::usage)?;
    // NCCL reads the variable as a list of short names.
    let path = library.to_string_lossy();
    if path.contains(',') || library.as_os_str().len() > MAX_PLUGIN_NAME {
        return Err(Failure::usage(format!(
            "NCCL cannot take the path {path}, which has a comma or over {MAX_PLUGIN_NAME} bytes; \
             move it, or set NCCL_NET_PLUGIN=weft and add its directory to LD_LIBRARY_PATH"
        )));
    }
    let config = Config::read_quietly();
    let mut variables = defaults::variables(&config, &library);
    variables.extend([
        ("NCCL_NET_PLUGIN".into(), library.into()),
        ("NCCL_NET".into(), "weft".into()),
        ("NCCL_NET_PLUGIN_REF_COUNT".into(), "1".into()),
    ]);
    for (name, value) in [("NCCL_DEBUG", "WARN"), ("NCCL_COLLNET_ENABLE", "1")] {
        if config.raw(name).is_none() {
            variables.push((name.into(), value.into()));
        }
    }
    if output.json {
        let command: Vec<_> = args.command.iter().map(|word| word.to_string_lossy()).collect();
        let environment: BTreeMap<_, _> =
            variables.iter().map(|(name, value)| (name, value.to_string_lossy())).collect();
        output.document(&serde_json::json!({ "command": command, "environment": environment }))?;
        return Ok(Status::Success);
    }
    let (program, arguments) = args.command.split_first().expect("clap requires a command");
    let mut command = Command::new(program);
    if SIGPIPE_WAS_IGNORED.load(Relaxed) {
        // SAFETY: ignoring a signal installs no handler, and is safe just before `exec`.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    let cause = command.args(arguments).envs(variables).exec();
    let missing = cause.kind() == io::ErrorKind::NotFound;
    Err(Failure {
        status: if missing { Status::NotFound } else { Status::NotExecutable },
        message: format!("cannot run {}: {cause}", program.display()),
    })
}

/// Weft's library, in the layouts of `make`, of distributions' packages and of a plain copy.
pub fn find_library() -> Result<PathBuf, String> {
    let program =
        env::current_exe().map_err(|cause| format!("cannot find this program: {cause}"))?;
    let beside = program.parent().unwrap_or(Path::new("/"));
    let prefix = beside.parent().unwrap_or(beside);
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let places = [beside.into(), prefix.join("lib"), prefix.join("lib64"), prefix.join(multiarch)];
    places.iter().map(|place| place.join(LIBRARY)).find(|file| file.is_file()).ok_or_else(|| {
        let (beside, lib) = (beside.display(), places[1].display());
        format!(
            "{LIBRARY} is not in {beside} or {lib}, and `cargo install` installs no library. Get it \
             with `pip install` of Weft's wheel or git URL, from the .deb or conda package, or with \
             `make install PREFIX={}` in a checkout",
            prefix.display()
        )
    })
}
