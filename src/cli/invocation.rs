//! The ways in which the program is called: by its own name, or by kubectl as a plugin.

use std::{ffi::OsString, path::Path};

#[derive(Debug, PartialEq)]
pub enum Invocation {
    /// With these arguments, of which the first is the name that the usage shows.
    Run(Vec<OsString>),
    /// kubectl asks what may follow these words.
    Complete(Vec<String>),
}

impl Invocation {
    pub fn of(mut arguments: Vec<OsString>) -> Self {
        let Some((program, rest)) = arguments.split_first_mut() else { return Self::Run(arguments) };
        match Path::new(program).file_name().and_then(|name| name.to_str()) {
            Some("kubectl_complete-flattop") => {
                return Self::Complete(rest.iter().map(|word| word.to_string_lossy().into()).collect());
            }
            Some("kubectl-flattop") => *program = "kubectl flattop".into(),
            _ => {}
        }
        put_the_command_first(rest);
        Self::Run(arguments)
    }
}

/// kubectl's users put the cluster's flags before the command too. They cannot be global flags here, because the
/// commands that need no cluster have a `--namespace` of their own.
fn put_the_command_first(arguments: &mut [OsString]) {
    let mut command = 0;
    while let Some(word) = arguments.get(command).and_then(|word| word.to_str()) {
        command += match word.split_once('=').map_or(word, |(flag, _)| flag) {
            "-n" | "--namespace" | "--context" | "--kubeconfig" | "--log-level" => 2 - usize::from(word.contains('=')),
            "-A" | "--all-namespaces" => 1,
            flag if flag.starts_with("-n") => 1,
            flag if flag.starts_with('-') => return,
            _ => return arguments[..=command].rotate_right(1),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectls_habits_work() {
        let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
        let cases = [
            ("flattop status -n games", "flattop status -n games"),
            ("flattop -n top status nodes", "flattop status -n top nodes"),
            ("flattop --context=a -ngames -A top", "flattop top --context=a -ngames -A"),
            ("/bin/kubectl-flattop -n a rollout pause b", "kubectl+flattop rollout -n a pause b"),
            ("flattop --help status", "flattop --help status"),
            ("flattop -n", "flattop -n"),
        ];
        for (given, meant) in cases {
            let meant = meant.split(' ').map(|word| word.replace('+', " ").into()).collect();
            assert_eq!(Invocation::of(words(given)), Invocation::Run(meant));
        }
        assert_eq!(Invocation::of(words("kubectl_complete-flattop ro")), Invocation::Complete(vec!["ro".into()]));
    }
}
