#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: scripts/launch_server.sh [--drafter DIR] [--nccl-pcie] [--foreground] [more SGLang flags...]

Starts SGLang with both parsers, waits for it, and runs `python -m pipeline.doctor` on it.
The server stays up when this ends. Its log is sglang-PORT.log and its process id is in sglang-PORT.pid.

  --drafter DIR  an EAGLE-3 drafter, as `python -m pipeline.convert` leaves it. It drafts a chain of three tokens;
                 SGLang flags that you add, such as --speculative-num-steps, override that.
  --nccl-pcie    the settings used on 8x RTX PRO 6000, which have no NVLink. An NCCL variable that is set stays.
  --foreground   become the server and skip the check, for systemd

Environment, with the defaults:
  MODEL=moonshotai/Kimi-K2.5  TP=8  HOST=127.0.0.1  PORT=30000  CONTEXT=32768  WAIT=3600
  REASONING_PARSER=kimi_k2  TOOL_PARSER=kimi_k2  SGLANG_PYTHON=python  PYTHON=python  CONFIG=
TEXT
}

host=${HOST:-127.0.0.1} port=${PORT:-30000} foreground=no
flags=(
  --model-path "${MODEL:-moonshotai/Kimi-K2.5}" --tp-size "${TP:-8}" --trust-remote-code
  --reasoning-parser "${REASONING_PARSER:-kimi_k2}" --tool-call-parser "${TOOL_PARSER:-kimi_k2}"
  --context-length "${CONTEXT:-32768}" --mem-fraction-static 0.85 --host "$host" --port "$port"
)

# SGLang reads the drafter after the model, so a wrong one is refused here, before ten minutes of loading.
add_drafter() {
  local config=$1/config.json window
  if [ -z "$1" ] || [ ! -f "$config" ]; then
    echo "--drafter needs a folder with a config.json, as \`python -m pipeline.convert\` writes it." >&2 && exit 2
  elif grep -q '"transformer_layer_config"' "$config"; then
    echo "$1 is a speculators checkpoint. Convert it first: python -m pipeline.convert CHECKPOINT --to DIR" >&2 && exit 2
  fi
  flags+=(
    --speculative-algorithm EAGLE3 --speculative-draft-model-path "$1"
    --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
  )
  # `convert` notes the attention window that the drafter was trained with. SGLang takes it only as a flag.
  window=$(sed -n 's/^ *"window": \([0-9][0-9]*\).*/\1/p' "$config")
  if [ -n "$window" ]; then flags+=(--speculative-draft-window-size "$window"); fi
  # A Llama drafter cannot use an MLA target's attention backend. `convert` notes null where the target has no MLA.
  if ! grep -q '"kv_lora_rank"\|Eagle3Deepseek\|"attention_backend": null' "$config"; then
    flags+=(--speculative-draft-attention-backend triton)
  fi
}

more=()
while [ $# -gt 0 ]; do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --foreground) foreground=yes ;;
    --nccl-pcie)
      for setting in PROTO=LL ALGO=Ring P2P_LEVEL=SYS MAX_NCHANNELS=16 BUFFSIZE=16777216 NTHREADS=512; do
        name=NCCL_${setting%=*}
        export "$name=${!name:-${setting#*=}}"
      done
      flags+=(--disable-custom-all-reduce)
      ;;
    --drafter=*) add_drafter "${1#*=}" ;;
    --drafter)
      add_drafter "${2:-}"
      shift
      ;;
    *) more+=("$1") ;;
  esac
  shift
done
flags+=(${more[@]+"${more[@]}"}) # last, since SGLang takes the last value of a flag

server=("${SGLANG_PYTHON:-python}" -m sglang.launch_server "${flags[@]}")
if [ $foreground = yes ]; then exec "${server[@]}"; fi

python=${PYTHON:-python} log=sglang-$port.log
[ "$host" = 0.0.0.0 ] && host=127.0.0.1
if ! "$python" -c 'import pipeline.core.config' 2>/dev/null; then
  echo "$python does not have the pipeline. Activate its environment, or set PYTHON." >&2 && exit 2
fi
listening() { (exec 3<>"/dev/tcp/$host/$port") 2>/dev/null; }
if listening; then
  echo "Port $port is in use. Stop that server, or set PORT." >&2 && exit 2
fi

set -m # a process group of its own, so that a Ctrl-C here leaves it running
nohup "${server[@]}" >>"$log" 2>&1 </dev/null &
pid=$!
set +m
echo $pid >"sglang-$port.pid"
echo "SGLang is starting; a large model takes about ten minutes. Its log is $log. To stop it: kill $pid" >&2

until listening; do
  if ! kill -0 $pid 2>/dev/null; then
    tail -n 20 "$log" >&2 && echo "SGLang has exited. The rest is in $log." >&2 && exit 3
  elif [ $SECONDS -ge "${WAIT:-3600}" ]; then
    echo "SGLang is still not listening after $SECONDS s. Read $log." >&2 && exit 3
  fi
  sleep 1
done
exec "$python" -m pipeline.doctor --base-url "http://$host:$port" --wait "${WAIT:-3600}" ${CONFIG:+--config "$CONFIG"}
