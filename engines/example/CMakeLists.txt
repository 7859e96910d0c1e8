cmake_minimum_required(VERSION 3.18)
project(srdeploy_example C CXX)

find_package(srdeploy REQUIRED)

add_executable(example example.cpp)
add_executable(example_c example.c)
target_link_libraries(example srdeploy::srdeploy)
target_link_libraries(example_c srdeploy::srdeploy)
