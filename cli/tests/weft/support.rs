//! Starting `weft`, and building plugins for it.

use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use weft_testing::hosts::Host;

/// A command with none of the caller's NCCL or Weft settings.
pub fn clean(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command
}

/// `weft` with the words of `arguments`.
pub fn weft(arguments: &str) -> Command {
    let mut command = clean(weft_testing::program());
    command.args(arguments.split_whitespace());
    command
}

/// `weft` on `host`, if it is started before this thread enters another.
pub fn weft_at(host: &Host, arguments: &str) -> Command {
    host.enter();
    weft(arguments)
}

/// `weft` on the test plugin, with one fault.
pub fn weft_on(fault: &str, arguments: &str) -> Command {
    let mut command = weft(arguments);
    command.arg("--plugin").arg(faulty()).env("FAULT", fault);
    command
}

pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Fails unless stdout is exactly one document of the current format.
    #[track_caller]
    pub fn json(&self) -> Value {
        let document: Value = serde_json::from_str(&self.stdout).expect(&self.stdout);
        assert_eq!(document["version"], 1);
        document
    }
}

pub fn run(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

pub use weft_testing::assert_says;

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// A process that is killed if the test fails first.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    /// Starts a `--listen` on port 0, and returns the port that it got.
    pub fn listening(command: &mut Command) -> (Self, u16) {
        let mut running = Self::start(command);
        let mut line = String::new();
        BufReader::new(running.child().stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        (running, line.trim().rsplit(':').next().unwrap().parse().expect(&line))
    }

    pub fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    pub fn finish(mut self) -> Ran {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Builds C `source` as the library `path`.
pub fn compile(path: &Path, source: &str, flags: &[&OsStr]) -> PathBuf {
    let file = path.with_extension("c");
    fs::write(&file, source).unwrap();
    let include = weft_testing::root().join("include");
    let own = ["-O1".as_ref(), "-pthread".as_ref(), "-I".as_ref(), include.as_os_str()];
    weft_testing::build_library(&file, path, &[&own, flags].concat());
    path.into()
}

/// The plugin whose fault the variable `FAULT` picks.
pub fn faulty() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libnccl-net-faulty.so");
        compile(&path, include_str!("faulty.c"), &[])
    });
    &BUILT
}

/// A plugin in `folder` that exports only ABI v4.
pub fn outdated(folder: &Path) -> PathBuf {
    compile(&folder.join("old.so"), "void *ncclNetPlugin_v4[16];", &[])
}

/// A plugin in `folder` that needs `libgone.so`, which no longer exists.
pub fn needy(folder: &Path) -> PathBuf {
    let gone =
        compile(&folder.join("libgone.so"), "int gone;", &["-Wl,-soname,libgone.so".as_ref()]);
    let source = "extern int gone; void *ncclNetPlugin_v8[19] = {&gone};";
    let needy = compile(&folder.join("needy.so"), source, &[gone.as_ref()]);
    fs::remove_file(gone).unwrap();
    needy
}
