#include <catch2/catch.hpp>

#include "parsing.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;

Variables slurm(Variables variables) {
  variables.insert({{"SLURM_JOB_ID", "7"},
                    {"SLURM_JOB_NODELIST", "h[1-2]"},
                    {"SLURM_TASKS_PER_NODE", "2(x2)"},
                    {"SLURM_PROCID", "0"},
                    {"SLURMD_NODENAME", "h2"}});
  return variables;
}

TEST_CASE("Slurm's slots are GPUs if there are any, and else tasks") {
  const auto [variables, first, second] = GENERATE(table<Variables, int, int>({
      {{}, 2, 2},
      {{{"SLURM_TASKS_PER_NODE", "4,1"}}, 4, 1},
      {{{"SLURM_GPUS_ON_NODE", "3"}}, 3, 3},
      {{{"SLURM_JOB_GPUS", "0,2,3"}}, 3, 3},
      {{{"SLURM_GPUS_PER_NODE", "a100:2,v100:1"}, {"SLURM_GPUS_ON_NODE", "8"}}, 3, 3},
      {{{"SLURM_STEP_ID", "0"}, {"SLURM_PTY_PORT", "1"}, {"SLURM_TASKS_PER_NODE", "1"}}, 1, 1},
      {{{"SLURM_STEP_ID", "4294967290"}}, 2, 2},
  }));
  const Options options = parse("train", slurm(variables));
  CHECK(options.scheduler == Scheduler::kSlurmJob);
  CHECK(options.hosts == Hosts{{"h1", first}, {"h2", second}});
  CHECK(options.allocated_hosts == options.hosts);
  CHECK(options.process_count == first + second);
}

// The lines of `scontrol --details show job 7` that matter, among others that look like them.
Files scontrol(const std::string& first, const std::string& second) {
  return {{"scontrol --details show job 7",
           "JobId=70 ArrayJobId=7\n     Nodes=h[1-2] CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\n\n"
           "JobId=7 JobName=Nodes=h1\n     Nodes=h1 CPU_IDs=0-1 Mem=0 GRES=" +
               first + "\n     Nodes=h2 CPU_IDs=0,2 Mem=0 GRES=" + second + "\n"}};
}

TEST_CASE("scontrol says how the GPUs are spread, and a step asks for all of its node's") {
  const auto [request, first, second] = GENERATE(table<Variables, int, int>({
      {{{"SLURM_GPUS", "5"}}, 4, 1},
      {{{"SLURM_GPUS", "2"}}, 1, 1},  // With --exclusive.
      {{{"SLURM_GPUS_PER_TASK", "1"}, {"SLURM_TASKS_PER_NODE", "3,2"}}, 4, 1},
      {{{"SLURM_TRES_PER_TASK", "cpu=3,gres/gpu:a100=1"}, {"SLURM_TASKS_PER_NODE", "2,1"}}, 2, 1},
  }));
  const Files files = scontrol("gpu:a100:3(IDX:0,2-3),nvme(CNT:8),gpu:v100:1(IDX:1)", "gpu(CNT:1)");
  const Options options = parse("train", slurm(request), files);
  CHECK(options.hosts == Hosts{{"h1", first}, {"h2", second}});
  CHECK(options.srun_options == SrunOptions{{"h1", {"--gres=gpu:4"}}, {"h2", {"--gres=gpu:1"}}});
}

TEST_CASE("without scontrol an uneven request is spread as it implies, with a warning") {
  const Options options = parse("-np 4 train", slurm({{"SLURM_GPUS_PER_TASK", "1"}}));
  CHECK(options.hosts == Hosts{{"h1", 2}, {"h2", 2}});
  CHECK_THAT(options.warnings.at(0), Contains("scontrol"));
}

TEST_CASE("a job that a heterogeneous one has submitted keeps to its own nodes") {
  const Variables parent{{"SLURM_JOB_ID_HET_GROUP_0", "6"},
                         {"SLURM_JOB_NODELIST_HET_GROUP_0", "a"}};
  CHECK(parse("train", slurm(parent)).hosts == Hosts{{"h1", 2}, {"h2", 2}});
}

TEST_CASE("GPUs that no variable mentions count, and other resources do not") {
  CHECK(parse("train", slurm({}), scontrol("gpu:3(IDX:0-2)", "gpu:3(IDX:1-3)")).process_count == 6);
  CHECK(parse("train", slurm({}), scontrol("gpumem(CNT:9)", "")).process_count == 4);
}

TEST_CASE("every part of a heterogeneous job gives its nodes") {
  const Options options = parse("train", slurm({{"SLURM_JOB_ID_HET_GROUP_0", "7"},
                                                {"SLURM_JOB_NODELIST_HET_GROUP_0", "a"},
                                                {"SLURM_TASKS_PER_NODE_HET_GROUP_0", "3"},
                                                {"SLURM_JOB_NODELIST_HET_GROUP_1", "b,c"},
                                                {"SLURM_GPUS_PER_NODE_HET_GROUP_1", "2"}}));
  CHECK(options.hosts == Hosts{{"a", 3}, {"b", 2}, {"c", 2}});
  CHECK(options.srun_options.at("c") == Words{"--het-group=1"});
}

TEST_CASE("a larger -np is spread in proportion, and a smaller one changes no host") {
  const Variables uneven = slurm({{"SLURM_TASKS_PER_NODE", "4,1"}});
  CHECK(parse("-np 10 train", uneven).hosts == Hosts{{"h1", 8}, {"h2", 2}});
  CHECK(parse("-np 7 train", slurm({})).hosts == Hosts{{"h1", 4}, {"h2", 3}});
  CHECK(parse("-np 2 train", uneven).hosts == Hosts{{"h1", 4}, {"h2", 1}});
  CHECK(parse("-np 10 train", uneven).allocated_hosts == Hosts{{"h1", 4}, {"h2", 1}});
}

TEST_CASE("hosts that the user names win, and never get extra slots") {
  const Options options = parse("-H h2:3 train", slurm({}));
  CHECK(options.hosts == Hosts{{"h2", 3}});
  CHECK(options.process_count == 3);
  CHECK(options.allocated_hosts == Hosts{{"h1", 2}, {"h2", 2}});
  CHECK(parse("-np 9 -H h2:3 train", slurm({})).hosts == Hosts{{"h2", 3}});
}

TEST_CASE("a task of srun keeps its ranks to itself") {
  const Options options = parse("-np 3 train", slurm({{"SLURM_STEP_ID", "0"}}));
  CHECK(options.scheduler == Scheduler::kSlurmTask);
  CHECK(options.hosts == Hosts{{"localhost", 3}});
  CHECK(parse("train", slurm({{"SLURM_STEP_ID", "0"}})).process_count == 1);
  CHECK(parse("train", slurm({{"SLURM_STEP_ID", "0"},
                              {"SLURM_GPUS_ON_NODE", "4"},
                              {"SLURM_TRES_PER_TASK", "gres/gpu=2"}}))
            .process_count == 2);
  CHECK(parse("train", slurm({{"SLURM_STEP_ID", "0"}, {"SLURM_STEP_GPUS", "0,1"}})).process_count ==
        2);
  CHECK_THAT(
      parse("train", slurm({{"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NUM_TASKS", "4"}})).warnings.at(0),
      Contains("4 copies"));
}

TEST_CASE("an allocation that makes no sense is named, and stops only a job that needs it") {
  const auto [variables, cause] = GENERATE(table<Variables, std::string>({
      {slurm({{"SLURM_TASKS_PER_NODE", "2(x"}}), "SLURM_TASKS_PER_NODE: "},
      {slurm({{"SLURM_JOB_NODELIST", "-oX"}}), "SLURM_JOB_NODELIST: "},
      {slurm({{"SLURM_JOB_ID_HET_GROUP_0", "7"},
              {"SLURM_JOB_NODELIST_HET_GROUP_0", "a"},
              {"SLURM_JOB_NODELIST_HET_GROUP_1", "a"}}),
       "a is in two parts"},
      {{{"PE_HOSTFILE", "gone"}}, "cannot read gone"},
      {{{"PBS_NODEFILE", "gone"}}, "cannot read gone"},
      {{{"LSB_JOBID", "1"}, {"LSB_MCPU_HOSTS", "h1 2 h2"}}, "LSB_MCPU_HOSTS: "},
  }));
  CHECK_THROWS_WITH(parse("train", variables), Contains(cause));
  CHECK_THAT(parse("-np 2 train", variables).warnings.at(0), Contains(cause));
  CHECK(parse("-np 2 -H a:2 train", variables).warnings.empty());
}

TEST_CASE("an allocation larger than the largest job needs -np") {
  const Variables huge = slurm({{"SLURM_TASKS_PER_NODE", "40000(x2)"}});
  CHECK_THROWS_WITH(parse("train", huge), Contains("limit of 65536 ranks"));
  CHECK(parse("-np 2 train", huge).process_count == 2);
}

TEST_CASE("PBS's slots are GPUs if there are any, and else lines of the node file") {
  const Files files{{"nodes", "h1\nh1\nh2\nh2\n"},
                    {"none", ""},
                    {"gpus", "h1-gpu1\nh2-gpu0\nh2-gpu1\nh2-gpu2\n"}};
  const auto [name, value, first, second] = GENERATE(table<std::string, std::string, int, int>({
      {"PBS_GPUFILE", "none", 2, 2},
      {"PBS_GPUFILE", "missing", 2, 2},
      {"PBS_GPUFILE", "gpus", 1, 3},
      {"CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c", 3, 3},
      {"CUDA_VISIBLE_DEVICES", "-1", 2, 2},
  }));
  const Options options = parse("train", {{"PBS_NODEFILE", "nodes"}, {name, value}}, files);
  CHECK(options.scheduler == Scheduler::kPbs);
  CHECK(options.hosts == Hosts{{"h1", first}, {"h2", second}});
}

TEST_CASE("LSF's hosts come from whichever list it gives") {
  Variables variables =
      GENERATE(Variables{{"LSB_MCPU_HOSTS", "h1 2 h2 2 "}}, Variables{{"LSB_HOSTS", "h1 h1 h2 h2"}},
               Variables{{"LSB_DJOB_HOSTFILE", "hosts"}},
               (Variables{{"LSB_MCPU_HOSTS", "batch1 1 h1 42 h2 42"},
                          {"CSM_ALLOCATION_ID", "3"},
                          {"CUDA_VISIBLE_DEVICES", "0,1"}}));
  variables["LSB_JOBID"] = "1";
  const Options options = parse("train", variables, {{"hosts", "h1\nh1\nh2\nh2\n"}});
  CHECK(options.scheduler == Scheduler::kLsf);
  CHECK(options.hosts == Hosts{{"h1", 2}, {"h2", 2}});
}

TEST_CASE("under CSM a host has a slot for each GPU, and never one for each core") {
  const Variables job{
      {"LSB_JOBID", "1"}, {"LSB_MCPU_HOSTS", "batch1 1 h1 42 h2 42"}, {"CSM_ALLOCATION_ID", "3"}};
  const Files csm{{"/opt/ibm/csm/bin/csm_node_attributes_query -n h1",
                   "Record_1:\n  discovered_cores:   44\n  discovered_gpus:    6\n"}};
  CHECK(parse("train", job, csm).hosts == Hosts{{"h1", 6}, {"h2", 6}});
  CHECK(parse("train", job).hosts == Hosts{{"h1", 1}, {"h2", 1}});
  CHECK(parse("-np 8 train", job).hosts == Hosts{{"h1", 4}, {"h2", 4}});
}

TEST_CASE("Grid Engine's slots are GPUs if there are any, and else those of all queues of a host") {
  const Files files{{"pe", "h1 2 a.q@h1 UNDEFINED\nh2 1 a.q@h2 0,0\nh1 1 b.q@h1 <NULL>\n"},
                    {"bad", "h1 2 a.q\nh2\n"}};
  CHECK(parse("train", {{"PE_HOSTFILE", "pe"}}, files).hosts == Hosts{{"h1", 3}, {"h2", 1}});
  CHECK(parse("train", {{"PE_HOSTFILE", "pe"}, {"CUDA_VISIBLE_DEVICES", "2,3"}}, files).hosts ==
        Hosts{{"h1", 2}, {"h2", 2}});
  CHECK_THROWS_WITH(parse("train", {{"PE_HOSTFILE", "bad"}}, files), Contains("bad:2: slots"));
}

}  // namespace
}  // namespace hvd::launcher
