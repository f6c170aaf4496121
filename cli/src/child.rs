//! Runs this program again, as the other end of a test or to contain a plugin's crash.

use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::VecDeque;
use std::ffi::CStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

/// This program, which ends when the calling thread does.
pub fn this_program() -> Result<Command> {
    let program = env::current_exe().map_err(|cause| {
        Failure::usage(format!("cannot find this program ({cause}); mount /proc"))
    })?;
    let mut command = Command::new(program);
    // SAFETY: `prctl` is safe between `fork` and `exec`.
    unsafe {
        command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        })
    };
    Ok(command)
}

/// This program with the arguments that it was given, and `--follow`.
pub fn follower() -> Result<Command> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    let options = arguments.iter().take_while(|argument| *argument != "--").count();
    arguments.insert(options, "--follow".into());
    let mut command = this_program()?;
    command.args(arguments);
    Ok(command)
}

/// Completes "the process ...".
pub fn describe(status: ExitStatus) -> String {
    let Some(signal) = status.signal() else {
        return format!("exited with status {}", status.code().unwrap_or_default());
    };
    // SAFETY: `strsignal` returns a terminated string for any number.
    let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
    format!("crashed with signal {signal} ({name})")
}

/// A line on the stdout of a supervised child.
#[derive(Serialize, Deserialize)]
pub enum ChildMessage<T> {
    /// What it does next, in words that follow "while".
    Step(String),
    Answer(T),
}

impl<T: Serialize> ChildMessage<T> {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("answers are plain data") + "\n"
    }
}

/// Ends a child without running the destructors of a plugin that was left half-way.
pub fn answer_and_exit(answer: impl Serialize, output: &mut Output) -> Result<Status> {
    output.write(&ChildMessage::Answer(answer).encode())?;
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(0) }
}

pub struct Supervised<T> {
    pub answer: Option<T>,
    /// How it crashed or hung, before its answer or after.
    pub abnormal_end: Option<String>,
    /// The last lines of its stderr.
    pub log: Vec<String>,
}

/// Runs a child that prints [`ChildMessage`]s, and kills it when it prints none for `patience`.
pub fn supervise<T: DeserializeOwned + Send + 'static>(
    command: &mut Command,
    patience: Duration,
) -> Result<Supervised<T>> {
    const LOG_LINES: usize = 12;
    let failure = |cause| Failure::usage(format!("cannot run a child process: {cause}"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Someone who asks for the log gets all of it, as it is written.
    if env::var_os("NCCL_DEBUG").is_some() {
        command.stderr(Stdio::inherit());
    }
    let mut child = command.spawn().map_err(failure)?;
    let (line_sender, lines) = mpsc::channel();
    let stdout = BufReader::new(child.stdout.take().expect("it is piped"));
    thread::spawn(move || {
        let parse = |line: String| serde_json::from_str::<ChildMessage<T>>(&line).ok();
        stdout
            .lines()
            .map_while(io::Result::ok)
            .filter_map(parse)
            .try_for_each(|line| line_sender.send(line))
    });
    let (log_sender, log) = mpsc::channel();
    let stderr = child.stderr.take();
    thread::spawn(move || log_sender.send(stderr.map(|pipe| tail(pipe, LOG_LINES))));

    let (mut step, mut answer, mut ended) = ("starting".to_owned(), None, None);
    let mut deadline = Instant::now() + patience;
    let abnormal_end = loop {
        let drained = match lines.recv_timeout(Duration::from_millis(100)) {
            Ok(line) => {
                deadline = Instant::now() + patience;
                match line {
                    ChildMessage::Step(next) => step = next,
                    ChildMessage::Answer(given) => (step, answer) = ("exiting".into(), Some(given)),
                }
                continue;
            }
            Err(waited) => waited == RecvTimeoutError::Disconnected,
        };
        ended = ended.or(child.try_wait().map_err(failure)?);
        let late = Instant::now() > deadline;
        match ended {
            Some(status) if drained || late => {
                let clean = status.success() && answer.is_some();
                break (!clean).then(|| format!("{} while {step}", describe(status)));
            }
            None if late => {
                child.kill().and_then(|()| child.wait()).map_err(failure)?;
                break Some(format!("hung for {patience:?} while {step}"));
            }
            _ => thread::sleep(Duration::from_millis(1)),
        }
    };
    // A process that the plugin started may keep the pipe open.
    let log = log.recv_timeout(Duration::from_secs(1)).ok().flatten().unwrap_or_default();
    Ok(Supervised { answer, abnormal_end, log })
}

fn tail(pipe: impl Read, count: usize) -> Vec<String> {
    let (mut pipe, mut lines, mut line) = (BufReader::new(pipe), VecDeque::new(), Vec::new());
    while pipe.by_ref().take(1024).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        lines.push_back(String::from_utf8_lossy(&line).trim_end().to_owned());
        lines.drain(..lines.len().saturating_sub(count));
        line.clear();
    }
    lines.into()
}
