# What stands in for the manual's commands in test_manual.py: the same programs, for a few steps.
set -euo pipefail
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

bert-tf() {
  case "$*" in
    serve*)  # "Then, in another terminal".
      "$BERT_TF" "$@" --port "$GRPC_PORT" &
      curl --retry 120 --retry-delay 1 --retry-connrefused "http://127.0.0.1:$REST_PORT/v1/models/support"
      return ;;
    pretrain*--model*) set -- "$@" --max_steps 1 --batch_size 4 ;;
    pretrain*) set -- "$@" --max_steps 1 --batch_size 4 --size tiny --noxla ;;
    finetune*) set -- "$@" --max_steps 2 --nocalibrate ;;
    distill*) set -- "$@" --max_steps 2 ;;
    export*) set -- "$@" --max_loss 1 ;;
  esac
  if [[ $* == *multi_worker* ]]; then
    TF_CONFIG=${TF_CONFIG/'"index": 0'/'"index": 1'} "$BERT_TF" "$@" >/dev/null &
    "$BERT_TF" "$@"
    wait $!
  else
    "$BERT_TF" "$@"
  fi
}

make() {
  case "$1" in
    install | test) set -- "$@" --dry-run ;;  # This very run is the test of these two.
    demo) if [[ $# == 1 ]]; then set -- "$@" --dry-run; fi ;;&  # The next runs the same script on the same rows.
    demo) set -- "$@" ARGS="--model $TINY" ;;
    web) set -- "$1" "$2 --noserve" ;;
    *) set -- "$1" "$2 --only_check_args" ;;  # They take from minutes to hours.
  esac
  command make --file "$ROOT/Makefile" --old-file={.venv,.venv-peers,.venv-tf220}/installed \
    --old-file=.venv/dev-installed "$@"
}

curl() { command curl --silent --fail --noproxy '*' "$@" && echo; }

docker() { test -f "$3" -a -d "$MODEL"; }

python3.13() { :; }
python3.14() { :; }
pip_for_another_machine() { test "$2" != --no-deps -o -f "$ROOT/${4:-}"; }
