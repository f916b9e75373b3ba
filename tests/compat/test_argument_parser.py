import pytest
from selfright.config import PoolerConfig
from selfright.utils.argparse_utils import FlexibleArgumentParser

from selfright import AsyncEngineArgs, EngineArgs


def parse(line, args_class=EngineArgs):
    parser = args_class.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("words", nargs="*")
    return parser.parse_args(line.split())


def test_a_script_reads_values_with_their_types_and_defaults():
    args = parse("--max_model_len=2K -tp 2 --batch-size 3 -- --a_b")
    assert (args.max_model_len, args.tensor_parallel_size, args.batch_size) == (2048, 2, 3)
    assert (args.pipeline_parallel_size, args.enable_prefix_caching, args.seed) == (1, True, 0)
    assert (args.model, args.words) == ("Qwen/Qwen3-0.6B", ["--a_b"])
    assert AsyncEngineArgs.from_cli_args(parse("", AsyncEngineArgs)).seed is None


def test_the_parsed_values_and_engine_args_both_pass_as_keywords():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m", runner="pooling", swap_space=4)
    args = EngineArgs(**vars(parser.parse_args([])))
    expected = EngineArgs("m", runner="pooling").create_engine_config()
    assert (
        args.create_engine_config() == EngineArgs(**vars(args)).create_engine_config() == expected
    )


def test_dotted_keys_join():
    args = parse("--hf_overrides.rope_theta 1e6 --hf-overrides.text_config.a_b=x")
    assert args.hf_overrides == {"rope_theta": 1e6, "text_config": {"a_b": "x"}}


def test_the_command_line_wins_over_a_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "batch-size: 4\nseed: 1\nenable_prefix_caching: false\nserved-model-name: [a, b]\n"
        "hf-overrides: {x: 1}\n"
    )
    args = parse(f"word --seed 2 --config {tmp_path / 'c.yaml'}")
    assert (args.batch_size, args.seed, args.enable_prefix_caching) == (4, 2, False)
    assert (args.served_model_name, args.hf_overrides) == (["a", "b"], {"x": 1})
    assert args.words == ["word"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("-tp two", "--tensor-parallel-size must be"), ("--config absent.yaml", "cannot be read")],
)
def test_a_bad_value_ends_as_argparse_does_with_the_cause(line, message, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert message in capsys.readouterr().err


def test_an_option_group_is_honoured_or_refused_as_its_json_is():
    group = PoolerConfig(pooling_type="CLS")
    group.use_activation = False
    pooler = EngineArgs("m", pooler_config=group).create_engine_config().pooler
    assert (pooler.pooling_type, pooler.use_activation) == ("CLS", False)
    with pytest.raises(ValueError, match="step_tag_id"):
        EngineArgs("m", pooler_config=PoolerConfig(step_tag_id=1)).create_engine_config()
